from mlx_cache.cli import main

raise SystemExit(main())

"""The one loop that runs many sequences on a model. It knows no HTTP and no chats."""

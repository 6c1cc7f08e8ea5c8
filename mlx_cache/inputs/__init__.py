"""Reading and checking what users give: arguments, sizes and text files."""

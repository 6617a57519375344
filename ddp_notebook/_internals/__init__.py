"""Others' private names (`names`), the one piece that patches (`patching`), and small readers that rest on them."""

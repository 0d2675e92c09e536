"""Tools: functions, an environment's methods, MCP servers and a workspace, and the loop that calls them."""

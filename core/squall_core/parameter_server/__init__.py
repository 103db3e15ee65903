"""The settings of the parameter-server exchanges, `rounds` and `asynchronous`, shared by agents, server and proxy."""

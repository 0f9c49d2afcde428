"""The command line: arguments, progress and messages. Heavy imports wait inside the commands."""

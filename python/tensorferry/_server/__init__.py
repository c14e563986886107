"""`ferry.Server`, and the options that it shares with `tensorferry serve`."""

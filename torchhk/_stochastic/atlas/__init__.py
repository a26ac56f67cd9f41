"""The four atlases that walkers move on, each with its step function."""

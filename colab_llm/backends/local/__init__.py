"""Our own engine as a backend: its process, the jobs sent to it, and its tokens as events."""

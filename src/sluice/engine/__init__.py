"""The engine: its public face, the memory plan, the scheduler, and the one loop that runs steps."""

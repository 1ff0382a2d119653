"""The commands as calls, for programs and notebooks. `kairkit` itself offers them."""

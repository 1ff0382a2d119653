"""The image formats. `kairkit.media.imageio` chooses among them."""

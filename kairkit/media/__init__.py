"""Files to arrays and back: images, video and CSV; resizing and colour."""

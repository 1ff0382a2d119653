"""What the video networks share."""

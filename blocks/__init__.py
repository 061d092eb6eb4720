"""Block presets, and the script that saves them."""

"""Image files as rows. Each image goes through three stages, which `blocks.py` runs in turn.

- Find: `files.py`, `archives.py`, `parquet.py` and `video.py` list the images of an input, and open their bytes.
- Decode: `plain.py` takes ordinary JPEG and PNG files, `tiff.py` takes TIFF, and `pillow.py` all the others.
- Transform: `transforms.py` brings the pixels to the channels and size that `survey.py` has settled.
"""

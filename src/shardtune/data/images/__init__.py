"""The images of rows: finding and decoding their files, and the processor that makes tokens and pixels of them."""

"""What a file may ask of a reader. Past a limit, the answer is a DataError, not an exhausted machine."""

MAX_RECORD_BYTES = 64 << 20  # a line or record, after decompression: some 16 million tokens
MAX_DOCUMENT_BYTES = 512 << 20  # a file that has to be parsed whole, such as one JSON value
MAX_SETTINGS_BYTES = 16 << 20  # a mixture file, a table or metadata
MAX_NESTING = 100  # lists and objects inside one another
MAX_NPY_HEADER_BYTES = 8 << 10  # real ones have 128

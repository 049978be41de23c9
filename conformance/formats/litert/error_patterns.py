"""Patterns that classify LiteRT's error messages. JavaScript uses them too; they ignore case."""

import re

MISSING_CUSTOM_OP_PATTERN = r"unresolved custom op|Select TensorFlow op|Flex"
UNSUPPORTED_PATTERN = r"not (currently |yet )?supported|unsupported|only support|Didn't find op"
# The end of our error messages when LiteRT.js rejects a dynamic shape.
FIXED_SIZE_HINT = "Export the model at a fixed size"

# The interpreter concatenates its error reports without a separator.
_REPORT_BOUNDARY = re.compile(
    r"(?<=\S)(?=Node number \d|Failed to |Restored original |Encountered unresolved )"
    r"|(?<=[a-z)]\.)(?=[A-Z][a-z]+ |failed to |(?:tflite|tensorflow)/)"
)


def separate_error_reports(message: str) -> str:
    """Return the interpreter's `message` with each error report on its own line."""
    return _REPORT_BOUNDARY.sub("\n", message)

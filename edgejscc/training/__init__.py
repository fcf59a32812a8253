"""Training of the image codecs and the task models."""

from edgejscc.errors import import_optional

import_optional("torch", "export")

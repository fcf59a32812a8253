# The runtime of older boards: tflite-runtime, which needs numpy<2 and has no wheels past Python 3.11.
# boards.sh has installed that Python.
build/boards/python3.10/bin/python -m venv --clear build/tflite-runtime
build/tflite-runtime/bin/pip install -q --no-compile "tflite-runtime==2.14.0" "numpy<2" pillow msgspec

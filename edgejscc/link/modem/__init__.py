"""Link version 2: self-describing frames, pulse shaping and the receiver."""

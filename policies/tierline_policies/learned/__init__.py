"""The models behind the learned tier and the gate: arrays in, arrays out."""

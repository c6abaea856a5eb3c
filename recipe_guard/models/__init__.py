"""The recipe's own model: a Conformer with a transducer head, a CTC head or both. Private."""

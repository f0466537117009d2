"""Any random-access source of dicts, such as Grain's or a Hugging Face dataset, as episodes of one step."""

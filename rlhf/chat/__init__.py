"""A model's chat format, learned from its template: how reasoning, calls and turns' ends are written."""

"""Guaranteed structure: a schema, regex, grammar or demanded call, which llguidance turns into token masks."""

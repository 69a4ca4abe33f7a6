"""The steps of a recipe, from its nested spec to the plan of one call."""

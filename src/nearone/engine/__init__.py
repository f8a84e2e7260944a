"""Plan a step, confirm the plan, and send each parameter to a back end. Start at `engine.py`."""

"""Rendered counterfactual scenes: ray-traced light transport, textured with photographs."""

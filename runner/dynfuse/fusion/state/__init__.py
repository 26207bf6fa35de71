"""What the step of a loop needs: states that are updated in place, and a guard for when it has ended."""

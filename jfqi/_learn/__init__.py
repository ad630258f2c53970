"""From a log to a policy worth deploying, and an estimate of any policy's value."""

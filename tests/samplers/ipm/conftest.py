import pytest

from easel.samplers.ipm.policy import InputSpace, Policy


@pytest.fixture
def policy_factory():
    """A function that builds an untrained policy for a job's model."""

    def build_policy(job):
        return Policy(InputSpace.from_model(job["model"], job["positive"][0][0]), job["vae"].latent_channels)

    return build_policy

import pytest

from tests.support import KEYS, transform_named


@pytest.fixture
def make(name, spaces, templates):
    def build(keys=KEYS, ndim=2, **options):
        return transform_named(name, templates(ndim) if name == "PADDIT" else spaces("lddmm", ndim), keys, **options)

    return build


@pytest.fixture
def needs_model(name):
    if name == "RandAdvAffine":
        pytest.skip("it has no fitted model, and so no pool to compare an image with")

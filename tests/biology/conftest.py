import pytest


@pytest.fixture(scope="session")
def gene_sets(data):
    def read(name):
        rows = (line.rstrip().split("\t") for line in data(name).read_text().splitlines())
        return {row[0]: row[2:] for row in rows}

    return read

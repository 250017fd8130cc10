import pytest
import yaml

from fedsim.base import plain_yaml


@pytest.mark.parametrize("name", ["é: 😀", "caf\udce9.csv", "1e-5", "a\nb", "no"])
def test_either_yaml_reads_what_the_other_wrote(name):
    tree = {"z": {"path": name, "lr": 1e-5}, "a": [None, True]}
    text = plain_yaml.dump(tree)
    assert plain_yaml.load(text) == yaml.safe_load(text) == tree
    assert plain_yaml.load(yaml.safe_dump(tree, allow_unicode=True)) == tree
    assert text.startswith("z:")

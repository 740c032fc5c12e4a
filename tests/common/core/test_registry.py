import pytest

from glaucofed_common.core.registry import Registry, UnknownNameError


@pytest.fixture
def registry():
    registry = Registry("loss", "glaucofed.tests", int)
    registry.add_entry("focal", 1)
    registry.add_entry("bce", 2)
    return registry


def test_unknown_name_lists_valid_names(registry):
    assert "dice" not in registry
    with pytest.raises(UnknownNameError, match=r"no loss 'dice'\. Choose from: bce, focal"):
        registry.get_entry("dice")


def test_duplicate_name_keeps_first_entry(registry):
    with pytest.raises(ValueError, match="'focal' is already registered"):
        registry.add_entry("focal", 3)
    assert registry.get_entry("focal") == 1


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    def write_package(name, entry_points, source):
        (tmp_path / f"{name}.py").write_text(source)
        (metadata_directory := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[glaucofed.tests]\n{entry_points}")
        monkeypatch.syspath_prepend(tmp_path)

    return write_package


def test_entry_point_is_imported_only_on_request(install_package, registry):
    install_package("working", "dice = working:VALUE\nbce = working:VALUE", "VALUE = 7")
    install_package("failing", "hinge = failing:VALUE", "import missing_dependency")
    assert registry.names == ("bce", "dice", "focal", "hinge")
    assert (registry.get_entry("dice"), registry.get_entry("bce")) == (7, 2)
    with pytest.raises(UnknownNameError, match=r"'hinge' cannot be loaded from failing:VALUE.*missing_dependency"):
        registry.get_entry("hinge")


def test_ambiguous_entry_point_is_rejected(install_package, registry):
    for name in ("first", "second"):
        install_package(name, f"dice = {name}:VALUE", "VALUE = 7")
    with pytest.raises(UnknownNameError, match="Uninstall one"):
        registry.get_entry("dice")


@pytest.mark.parametrize("name", ["", "../dice", "dice.v2", "dice\n"])
def test_name_must_be_valid_as_key_and_directory(registry, name):
    with pytest.raises(ValueError, match="ASCII letters"):
        registry.add_entry(name, 3)

"""Vela's ``.ini`` files. Nothing here imports torch."""

from __future__ import annotations

import configparser
import importlib.util
from configparser import ConfigParser
from pathlib import Path

from et_passkit import PasskitError

SECTIONS = {"system_config": "System_Config", "memory_mode": "Memory_Mode"}
_AREAS = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_OF_AN_AREA = "clock_scale ports_used burst_length read_latency write_latency max_reads max_writes"
_OTHER_KEYS = (
    "inherit core_clock axi0_port axi1_port const_mem_area arena_mem_area cache_mem_area "
    "arena_cache_size"
)
_KEYS = {*_OTHER_KEYS.split(), *(f"{a}_{key}" for a in _AREAS for key in _OF_AN_AREA.split())}
_SPELLINGS = {word.casefold(): word for word in (*_KEYS, *_AREAS, "Axi0", "Axi1")}


def merged_config(file: str | None) -> ConfigParser:
    """Arm's sections, and in their place or beside them the user's."""
    found = importlib.util.find_spec("ethosu")
    folders = found.submodule_search_locations or () if found else ()
    config = _parser()
    config.read(Path(folder, "config_files", "Arm", "vela.ini") for folder in folders)
    if file:
        own = users_config(file)
        config.update((name, own[name]) for name in own.sections())
    return config


def users_config(file: str) -> ConfigParser:
    """In Vela's own spellings, since it minds the case and passes over a key that it lacks."""
    config = _parser()
    try:
        config.read_string(Path(file).read_text(encoding="utf-8-sig"), Path(file).name)
    except (OSError, UnicodeError, configparser.Error) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise PasskitError(
            f"The config {file} cannot be read: {cause}. Give a Vela .ini file in UTF-8."
        ) from error
    if not (sections := _board_sections(config)):
        raise PasskitError(
            f"The config {file} has no System_Config or Memory_Mode section. Add one."
        )
    for section in sections:
        section.update({key: _spelling(text.strip("\"'")) for key, text in section.items()})
    return config


def unknown_keys(config: ConfigParser) -> list[str]:
    return sorted({key for section in _board_sections(config) for key in section} - _KEYS)


def section_names(config: ConfigParser, kind: str) -> list[str]:
    sections = (section.partition(".") for section in config.sections())
    return [name for found, _, name in sections if found == kind]


def ancestry(config: ConfigParser, section: str) -> list[str]:
    """A section, and those that it inherits from."""
    found: list[str] = []
    while config.has_section(section) and section not in found:
        found.append(section)
        section = config.get(section, "inherit", fallback="")
    return found


def inherited(config: ConfigParser, section: str, key: str) -> str | None:
    return next((config[s][key] for s in ancestry(config, section) if key in config[s]), None)


def _board_sections(config: ConfigParser) -> list[configparser.SectionProxy]:
    return [own for name, own in config.items() if name.partition(".")[0] in SECTIONS.values()]


def _parser() -> ConfigParser:
    parser = ConfigParser(interpolation=None, inline_comment_prefixes=";#")
    parser.optionxform = _spelling  # type: ignore[assignment, method-assign]
    return parser


def _spelling(word: str) -> str:
    return _SPELLINGS.get(word.casefold(), word)

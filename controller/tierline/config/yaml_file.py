"""Reads a YAML file into a model, and names the line of whatever is wrong."""

import codecs
import re
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from yaml.reader import ReaderError

from tierline.base.errors import ConfigError
from tierline.base.limits import MAX_DIGITS
from tierline.base.text import storable
from tierline.base.validation import Location, first_problem

Model = TypeVar("Model", bound=BaseModel)

# PyYAML notices these only lines later, but remembers where they began.
_LEFT_OPEN = re.compile("flow (mapping|sequence)|quoted scalar|simple key")
_NOT_FINITE = re.compile(r"[-+]?\.(nan|inf)", re.IGNORECASE)
MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 200_000
_CHARACTERS_PER_VALUE = 100


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _read_text(path)
        try:
            loader = yaml.SafeLoader(text)
            root = loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise ConfigError(f"{path}:1: expected lines of `key: value`; see `tierline init`")
            self._root = root
            self._check(root, {})
            self.content = loader.construct_document(root)
        except yaml.MarkedYAMLError as error:
            raise ConfigError(f"{path}:{_explain_syntax(error, text)}") from None
        except ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(f"{path}:{line}: it has a control character; remove it") from None
        except RecursionError:
            raise ConfigError(f"{path}: it is nested too deeply; flatten it") from None
        # PyYAML lets these out for a value that does not fit its tag, such as `!!bool maybe`.
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            raise ConfigError(f"{path}: a value cannot be read ({error}); quote it") from None

    def parse(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.content)
        except ValidationError as error:
            raise self.error(*first_problem(error, model)) from None

    def error(self, location: Location, message: str) -> ConfigError:
        return ConfigError(f"{self.where(location)}: {message}")

    def where(self, location: Location) -> str:
        """`file:line` of the deepest part of `location` that is in the file."""
        node: yaml.Node = self._root
        line = node.start_mark.line
        for part in location:
            if isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == str(part):
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and part in range(len(node.value)):
                node = node.value[int(part)]
                line = node.start_mark.line
        return f"{self.path}:{line + 1}"

    def _check(self, node: yaml.Node, counts: dict[int, int | None]) -> int:
        """Counts its values with aliases written out, which a few lines can make billions of."""
        where = f"{self.path}:{node.start_mark.line + 1}"
        if isinstance(node, yaml.ScalarNode):
            if id(node) not in counts and (problem := _scalar_problem(node)):
                raise ConfigError(f"{where}: {problem}")
            counts[id(node)] = None
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE
        if id(node) in counts:
            if (known := counts[id(node)]) is None:
                raise ConfigError(f"{where}: an alias stands inside its own anchor; write it out")
            return known
        counts[id(node)] = None
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if is_mapping else node.value
        count = counts[id(node)] = 1 + sum(self._check(child, counts) for child in children)
        if count > MAX_YAML_VALUES:
            raise ConfigError(
                f"{where}: with its aliases written out this has over {MAX_YAML_VALUES:,} values; "
                "use fewer"
            )
        # YAML would keep the last of a repeated key silently.
        seen = set()
        for key, _ in node.value if is_mapping else ():
            if (name := str(key.value)) in seen:
                line = key.start_mark.line + 1
                raise ConfigError(f"{self.path}:{line}: '{name}' is given twice; keep one")
            seen.add(name)
        return count


def _scalar_problem(node: yaml.ScalarNode) -> str | None:
    if storable(node.value) != node.value:
        return "it has an escape for NUL, or for half a character; write the character itself"
    is_number = node.tag.endswith((":int", ":float"))
    if is_number and (len(node.value) > MAX_DIGITS or _NOT_FINITE.fullmatch(node.value)):
        return f"{node.value:.20} is not a number that can be used; write an ordinary one"
    return None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise ConfigError(f"{path} is over {MAX_YAML_BYTES >> 20} MiB; check the path")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> str:
    """`line: cause; fix`."""
    # A no-break space looks like a space, but YAML takes it for a letter.
    if pasted := re.search("^[^#\n\xa0]*:\xa0|^ *-?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        return f"{line}: it has a no-break space; type a plain space in its place"
    mark = error.context_mark if _LEFT_OPEN.search(error.context or "") else error.problem_mark
    return (
        f"{mark.line + 1 if mark else 1}: not valid YAML ({error.problem}); "
        "check the indentation (spaces, not tabs), colons, brackets and quotes"
    )

"""Read a directed graph from an edge list. Ambiguous input is an error that gives the line."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mode
from urllib.parse import quote, unquote

from noesis_tools.console import InputError, as_input_error
from noesis_tools.tokenizer import normalize_text

MAX_FILE_LENGTH = 2_000_000  # characters
MAX_LINE_LENGTH = 10_000

ARROW = "->|→"
SPACE = r"\s+"
SEPARATORS = (ARROW, "\t", ";", ",", SPACE)  # in order of precedence
NEEDS_QUOTES = {SPACE: "|[,;→]|->", ARROW: r"|[,{}\t]|<-|--|/\*|:\s|\s[-(\[]|\[.*=|[-<.:!?]$|^>"}
UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]")
COMMENT_OR_QUOTED = re.compile(r'(?m)(?:^ *%|(?<!\S)(?:#|//)).*|(?<!\w)((?:"[^"]*")+)')
IGNORED_SUFFIX = re.compile(r"[\s,;](#(\s.*)?$|\{('.*)?\})")  # a comment, or NetworkX's attributes
GRAPHVIZ_SYNTAX = r"\[(?![^]]*\bdir *=)[^][=]*=[^][]*\]|(?<!\S)//.*|^(?:strict )?digraph.*?\{|\}$|;"
UNDIRECTED = re.compile(r"(?im)^ *(% *sym\b|# *undirected( graph\b| *$))")  # KONECT and SNAP
HEADING = r"(\w+[_.])?(?i:{})((?i:node|id)|[_. ][A-Za-z_ ]+|[A-Z][a-z]\w*)?|(?i:node[ _]?{})"
SOURCE_HEADING = HEADING.format("source|from|src|start|origin", 1)
TARGET_HEADING = HEADING.format("target|to|dst|dest|destination|end", 2)
TREE_HEADING = r"(?i)(parent|child)[ _]?(node|id)?"
NOTE_HEADING = r"id|index|label|name|notes?|comment|colou?r|date|time|type|status|relation"
WEIGHT_HEADING = r"weight|cost|length|distance|capacity|count|value|score|time\w*"
DIRECTION = re.compile(
    r"(un|bi)direct\w*|both|mutual|revers\w*|back|symmetric|(one|two).?way|<-*>?"
)
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
MISSING_VALUES = ("", "NA", "NaN", "nan")
ADD_HEADER = "Give the file a header that names its columns: source, target, weight or note"

Edge = tuple[str, str]
Rows = dict[int, list[str]]  # by line number


def normalize_name(name: str) -> str:
    return " ".join(normalize_text(name).split())


def require(condition: object, line_number: int, message: str) -> None:
    if not condition:
        raise InputError(f"line {line_number}: {message}")


def encode_quoted(match: re.Match[str]) -> str:
    """Percent-encode a quoted field, so that no later pattern matches its punctuation."""
    return '"' + quote(match[1][1:-1].replace('""', '"')) + '"' if match[1] else match[0]


def split_lines(text: str) -> tuple[dict[int, str], dict[int, str]]:
    """The data lines and the comment lines, by line number."""
    lines = {}
    comments = {}
    line_number = 1
    for line in COMMENT_OR_QUOTED.sub(encode_quoted, text).split("\n"):
        decoded = unquote(line, errors="ignore")
        require(len(decoded) <= MAX_LINE_LENGTH, line_number, f"longer than {MAX_LINE_LENGTH:,}")
        require(not UNPRINTABLE.search(decoded), line_number, "save the file as plain UTF-8 text")
        data = IGNORED_SUFFIX.sub("", line).strip(" ")
        if line.lstrip().startswith(("#", "%")):
            comments[line_number] = line.strip()
        elif normalize_name(data).strip(' ,;"'):
            lines[line_number] = data
        line_number += 1 + decoded.count("\n")
    return lines, comments


def split_cells(line_number: int, line: str, separator: str) -> list[str]:
    if separator in (ARROW, SPACE):  # in a spreadsheet's cell, ` #red` may be part of a name
        line = re.sub(r"\s#\D.*", "", line).strip()
    cells = []
    for field in re.split(separator, line.rstrip(" \t,;")):
        cell = normalize_text(field).strip()
        is_quoted = re.fullmatch('"[^"]*"', cell)
        has_syntax = re.search(r'\s#|\B"' + NEEDS_QUOTES.get(separator, ""), cell)
        advice = "use one ASCII separator, delete any label, and quote a name that has punctuation"
        require(is_quoted or not has_syntax, line_number, f"{unquote(field)!r:.40}: {advice}")
        cells.append(normalize_name(unquote(cell[1:-1]) if is_quoted else cell))
    return cells


def check_comment(line_number: int, comment: str, separator: str, column_count: int) -> None:
    require(not re.match(r"%( *bip\b|%Matrix)", comment), line_number, "export a plain edge list")
    if re.search("(?i)undirected|bidirectional", comment):
        require(UNDIRECTED.match(comment), line_number, "write `# Undirected graph`, or delete it")
    cells = [cell.strip() for cell in re.split(separator, comment.strip("#% \t,;"))]
    columns = find_node_columns(cells)
    is_prose = separator in (ARROW, SPACE) and comment[1:2] in " \t#%" and not columns
    if 2 <= len(cells) <= column_count and not is_prose:
        require(columns == [0, 1], line_number, "a comment or a row? Delete it, or quote the name")


def find_node_columns(row: list[str]) -> list[int]:
    """If `row` is a header, the indices of its source columns and then of its target columns."""
    sources, targets, tree_columns = (
        [index for index, cell in enumerate(row) if re.fullmatch(pattern, cell)]
        for pattern in (SOURCE_HEADING, TARGET_HEADING, TREE_HEADING)
    )
    if sources and targets:
        return sources + targets
    if len(tree_columns) > 1:  # parent or child may be the source, so their order decides
        return tree_columns
    return [0, 1] if len(row) > 2 and row[2].lower() == "weight" else []


def pop_header(rows: Rows) -> list[str]:
    """Remove the header and any title above it from `rows`. Return [] if there is no header."""
    line_number = next((n for n in list(rows)[:6] if find_node_columns(rows[n])), 0)
    if not line_number:
        return []
    header = rows[line_number]
    shares_name = any(set(header) & set(rows[n]) for n in rows if n != line_number)
    is_edge = shares_name if len(header) == 2 else NUMBER.fullmatch(header[-1])
    if is_edge and line_number > min(rows):
        return []
    *titles, _ = [rows.pop(n) for n in list(rows) if n <= line_number]
    follows_edge = any(
        len(row) == len(header) or NUMBER.fullmatch(" ".join(row[2:])) for row in titles
    )
    is_ambiguous = is_edge or follows_edge or header in rows.values()
    require(not is_ambiguous, line_number, f"a header or an edge? {ADD_HEADER}")
    require(len(find_node_columns(header)) == 2, line_number, "keep one source and one target")
    require("undirected" not in str(titles).lower(), line_number, "make the title a `#` comment")
    return ["index" if header[0] in ("", "Unnamed: 0") else header[0], *header[1:]]


def check_first_row(rows: Rows) -> None:
    """In a file with no known header, refuse a first row that may be a count line or a header."""
    first, *others = rows.values()
    nodes = {name for row in others if row != first for name in row[:2]}
    if all(map(str.isdecimal, first)):
        counts = [float(cell) for cell in first]
        min_node_count = max([len(nodes), *map(float, filter(str.isdecimal, nodes))])
        nodes_first = counts[0] >= min_node_count and len(others) in counts[1:]
        edges_first = counts[1] >= min_node_count and len(others) == counts[0] > 1
        message = "a count line? Delete it, or put the header `source`, `target` above an edge"
        require(not (nodes_first or edges_first), min(rows), message)
    is_isolated = nodes and nodes.isdisjoint(first) and not NUMBER.fullmatch(first[-1])
    are_letters = all(len(name) == 1 for name in nodes.union(first))
    message = (
        "an unknown header? Name its columns `source` and `target`, or put those above an edge"
    )
    require(first[0] and (are_letters or not is_isolated), min(rows), message)


def has_unnamed_index(rows: Rows, header: list[str]) -> bool:
    """Whether the first column numbers the rows and has no heading, as in R's write.table."""
    if {len(row) for row in rows.values()} != {(len(header) or 2) + 1}:
        return False
    first, second, third, *_ = zip(*rows.values(), strict=True)
    numbers = tuple(map(str, range(len(rows) + 2)))
    has_fractions = second[0].isdigit() and "." in "".join(third)
    if first not in (numbers[:-2], numbers[1:-1]) or has_fractions:
        return False
    is_chain = second in (numbers[1:-1], numbers[2:]) and second != first
    may_be_weighted = "".join(third).isdigit() and (is_chain or set(second).isdisjoint(third))
    require(header and not may_be_weighted, min(rows), f"an index or weights? {ADD_HEADER}")
    return True


def parse_table(rows: Rows, header: list[str]) -> Iterator[Edge]:
    for line_number, row in rows.items():
        require(row[1:], line_number, "expected a source, the file's ASCII separator and a target")
    if rows and not header:
        check_first_row(rows)
    if has_unnamed_index(rows, header):
        header = ["index", *header]
    columns = find_node_columns(header) or [0, 1]
    is_ragged = len({len(row) for row in rows.values()}) > 1
    for line_number, row in rows.items():
        cells = dict(enumerate(row))
        source, target = (cells.pop(index, "") for index in columns)
        is_missing = {source, target}.intersection(MISSING_VALUES if header else [""])
        require(not is_missing, line_number, "the source or the target is empty or NA")
        yield source, target
        for index, cell in cells.items():
            heading = header[index].lower() if index < len(header) else ""
            # The 3 in `1 2 3` below `0 1`, or in `1 binds 3`, may be a node.
            may_be_node = cell.isdigit() and (is_ragged or source.isdigit() > target.isdigit())
            if not header and index == 2 and not may_be_node:
                heading = "weight"
            if heading in ("type", "direction") and cell.lower() in ("undirected", "mutual"):
                yield target, source
            elif cell not in MISSING_VALUES and not is_annotation(heading, cell.lower(), target):
                problem = f"{cell!r:.40} may be a node, a part of a name or a direction"
                raise InputError(f"line {line_number}: {problem}. {ADD_HEADER}")


def is_annotation(heading: str, cell: str, target: str) -> bool:
    """Whether a cell in an extra column is certainly neither a node nor a direction."""
    if not heading or "direct" in heading or DIRECTION.search(heading) or DIRECTION.fullmatch(cell):
        return cell == "directed"
    is_weight = re.fullmatch(WEIGHT_HEADING, heading) or not (target + cell).isdigit()
    return bool(re.fullmatch(NOTE_HEADING, heading) or is_weight and NUMBER.fullmatch(cell))


def parse_arrows(lines: dict[int, str], is_graphviz: bool) -> Iterator[Edge]:
    chains = []
    for line_number, line in lines.items():
        for statement in filter(str.strip, re.split(GRAPHVIZ_SYNTAX, line.strip())):
            names = split_cells(line_number, statement, ARROW)
            is_chain = not re.search(r"\w(:| +)\w", statement) if is_graphviz else len(names) > 1
            require(is_chain and all(names), line_number, "expected `a -> b`")
            chains.append((line_number, names, statement.rstrip().endswith('"')))
    nodes = {name for _, names, _ in chains for name in names}
    for line_number, names, is_quoted in chains:
        # `Gate 5` is a name, but `b 5` is a node and a label if `b` is also a node.
        prefixes = (names[-1][: match.start()] for match in re.finditer(r"[ (\[:=]", names[-1]))
        advice = "delete the text after the target, or quote the whole name"
        has_label = not is_quoted and not nodes.isdisjoint(prefixes)
        require(not has_label, line_number, f"{names[-1]!r:.40}: {advice}")
        yield from pairwise(names)


def detect_separator(line: str) -> str:
    return next((pattern for pattern in SEPARATORS if re.search(pattern, line.strip())), SPACE)


def parse_edges(text: str) -> Iterator[Edge]:
    lines, comments = split_lines(text)
    is_graphviz = any(re.match(r"(strict )?digraph\b.*\{", line) for line in lines.values())
    is_konect = re.match(r"% *a?sym\b", text)
    separator = SPACE
    if lines and not is_konect:
        separator = ARROW if is_graphviz else mode(map(detect_separator, lines.values()))
    rows = {n: split_cells(n, line, separator) for n, line in lines.items() if separator != ARROW}
    column_count = max(map(len, rows.values()), default=2)
    for line_number, comment in comments.items():
        check_comment(line_number, comment, separator, column_count)
    if separator == ARROW:
        return parse_arrows(lines, is_graphviz)
    sif_rows = [row for row in rows.values() if len(row) > 1]
    if sif_rows and all(row[1] in ("pp", "pd") and row[2:] and all(row) for row in sif_rows):
        return ((row[0], target) for row in sif_rows for target in row[2:])
    return parse_table(rows, ["from", "to", "weight", "time"] if is_konect else pop_header(rows))


def read_edges(path: Path | str) -> set[Edge]:
    """The distinct (source, target) pairs, self-loops included."""
    with as_input_error(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_FILE_LENGTH + 1)
    if len(text) > MAX_FILE_LENGTH:
        raise InputError(f"{path} has over {MAX_FILE_LENGTH:,} characters; keep a subgraph")
    text = text.replace("\ufeff", "")  # concatenated files have a byte-order mark each
    edges = set(parse_edges(text))
    if not edges:
        raise InputError(f"{path} has no edges")
    if UNDIRECTED.search(text):
        edges |= {(target, source) for source, target in edges}
    integers: dict[str, str] = {}  # pandas writes 7 as 7.0 in a column with a missing value
    for column in zip(*edges, strict=True):
        if all(map(NUMBER.fullmatch, column)):
            integers |= {name: re.sub(r"^(-?(0|[1-9]\d*))\.0+$", r"\1", name) for name in column}
    return {(integers.get(u, u), integers.get(v, v)) for u, v in edges}

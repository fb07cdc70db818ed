"""The edge-list reader. Each case is named after the bug that it catches."""

import csv
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from noesis_tools import edge_list
from noesis_tools.console import InputError

SEEDED = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def read_text(tmp_path):
    def read_text(content):
        file = tmp_path / "edges.txt"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return edge_list.read_edges(file)

    return read_text


def parametrize_cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


SAME_GRAPH = {
    "indents become cells": "  p   q \n\tq r\nx y\t\n",
    "tabs do not separate": "p\tq\nq\tr\nx\ty",
    "spaces join names": 'p, q\n"q" ,r\nx,y,\n',
    "decimal commas separate": "p;q;0,5\nq;r;1,5\nx;y;\n",
    "a chain is one edge": "p -> q → r\nx->y;\n",
    "comments become edges": "# it's \"odd\np q # why\nq r #what\n# x p\n% so\nx y\n",
    "a byte-order mark joins names": '\ufeff"Source","Target"\r\np,q\r\n,\r\n\r\nq,r\r\nx,y\r\n',
    "CR ends no line": "p q\rq r\rx y\r",
    "a title is an edge": "My graph,\n,\nFROM,TO,note\np,q,one\nq,r,\nx,y,two\n",
    "a title of words is an edge": "Edges of my graph\nsource target\np q\nq r\nx y\n",
    "the target is taken as the source": "to_city;from_city\nq;p\nr;q\ny;x\n",
    "camel case hides a header": "ToNodeId\tFromNodeId\nq\tp\nr\tq\ny\tx\n",
    "child and parent are swapped": "child,parent\np,q\nq,r\nx,y\n",
    "a weight heading is an edge": "Package;Needs;Weight\np;q;1\nq;r;2\nx;y;3\n",
    "a commented header is refused": "# source,target\np,q\nq,r\nx,y\n",
    "weights are refused": "p q 0.5\nq r\nx y 1e-3\n",
    "numbers under any heading are refused": "from,to,minutes\np,q,5\nq,r,7\nx,y,NA\n",
    "write.csv's labels are sources": '"","from","to"\n"2","p","q"\n"5","q","r"\n"9","x","y"\n',
    "write.table's labels are sources": '"from" "to"\n"1" "p" "q"\n"2" "q" "r"\n"3" "x" "y"\n',
    "pandas' index is the source": "\ttarget\tsource\n0\tq\tp\n1\tr\tq\n2\ty\tx\n",
    "an index saved twice is a node": ",index,src,dst\n0,3,p,q\n1,4,q,r\n2,8,x,y\n",
    "NetworkX's attributes are cells": "p q {}\nq r {'w': {'a': 2}, 'c': '#f00'}\nx y {}\n",
    "SIF's relation is a node": "p\tpd\tq\nq\tpp\tr\nlonely\nx\tpp\ty\n",
    "SNAP's header is a row": "# Directed graph\n# FromNodeId\tToNodeId\np\tq\nq\tr\nx\ty\n",
    "KONECT's times are nodes": "% asym positive\n% 3 5 5\np q\t1 99\nq r\t2 98\nx y\t1 97\n",
    "Graphviz's syntax joins names": (
        'digraph "G" {\n\trankdir=LR;\n\tnode [shape=box];\n\tp [label="a -> b"]\n'
        '\t// p -> y\n\t"p" -> q [color="#f00", w=2]; q -> r\n\tx -> y;\n}\n'
    ),
    "invisible characters split a node": "p,q\u2060\n\ufeffq\ufe0f,r\n\u200b\n\ufeff# note\nx,y\n",
    "a no-break space does not separate": "p\u00a0q\nq r\nx y\n",
    "a quoted line break ends a row": 'from,to,note\np,q,"a ""b"",\n# c\n\nd,e"\nq,r,\nx,y,"f"\n',
    "a quote in a comment opens a field": 'p q # 5 "a\nq r\nx "y"\n',
    "a digraph needs many lines": "strict digraph { p -> q -> r; x -> y }",
}


@parametrize_cases(SAME_GRAPH)
def test_one_graph_as_people_and_programs_write_it(case, read_text):
    assert read_text(case) == {("p", "q"), ("q", "r"), ("x", "y")}


OTHER_GRAPHS = {
    "Gephi's types are ignored": (
        "Source,Target,Type,Id,Label,Weight\n1,2,Undirected,0,,1\n2,3,Directed,1,road,2.5\n",
        "1>2 2>1 2>3",
    ),
    "KONECT's sym goes one way": ("% sym unweighted\n5 6\n", "5>6 6>5"),
    "SNAP's undirected goes one way": ("# Undirected graph: g.txt\n5\t6\n", "5>6 6>5"),
    "undirected needs a capital": ("#UNDIRECTED\n5 6\n", "5>6 6>5"),
    "a chain has a count line": ("1 2\n2 3\n3 4\n", "1>2 2>3 3>4"),
    "a cycle has a count line": ("1 2\n2 1\n", "1>2 2>1"),
    "a disconnected edge of numbers is a header": ("10 20\n30 40\n", "10>20 30>40"),
    "a disconnected edge of letters is a header": ("p q\nx y\n", "p>q x>y"),
    "a connected first row is a header": ("ann bob\nbob eve\n", "ann>bob bob>eve"),
    "SIF's later targets are lost": ("7 pp 8 9\n", "7>8 7>9"),
    "an index without a heading is the source": ("from,to\n0,9,8\n1,8,0\n", "9>8 8>0"),
    "weights on a chain are nodes": ("0 1 1.0\n1 2 2.0\n", "0>1 1>2"),
    "7.0 is not 7": ("from,to\n3,7.0\n7,10.0\n", "3>7 7>10"),
    "floats hide an index": ("from,to\n0,5.0,6.0\n1,6.0,8.0\n", "5>6 6>8"),
    "numbers are rewritten": ("007,1.10\n7,1.1\n", "007>1.10 7>1.1"),
    "a version among names is rewritten": ("p,2.0\n2.0,q\n", "p>2.0 2.0>q"),
    "one name becomes two nodes": ("p,2.0\n2.0,3.0\n", "p>2 2>3"),
    "edges above `start end` are a title": ("start p\nstart end\n", "start>p start>end"),
    "arrows have a header": ("start -> end\n", "start>end"),
    "the advised header fails": ("node1,node2\nstart,end\nend,p\n", "start>end end>p"),
    "# in a name starts a comment": ('C#,#news\n"#news",p\n', "C#>#news #news>p"),
    "self-loops go, or repeats stay": ("p p\np q\np q\n", "p>p p>q"),
    "case is folded, or accents are not": ("e\u0301 É\n", "é>É"),
}


@parametrize_cases(OTHER_GRAPHS)
def test_what_changes_the_graph(case, read_text):
    text, edges = case
    assert read_text(text) == {tuple(edge.split(">")) for edge in edges.split()}


def test_only_the_files_own_separator_splits_names(read_text):
    assert read_text("from\tto\nNew York\tSmith, J\nO'Hare\t東京") == {
        ("New York", "Smith, J"),
        ("O'Hare", "東京"),
    }


def test_white_space_within_a_name_is_collapsed(read_text):
    assert read_text("p,La  Paz\nLa\u00a0Paz,q\n") == {("p", "La Paz"), ("La Paz", "q")}


def test_an_arrow_target_can_have_spaces_and_quoted_punctuation(read_text):
    edges = read_text('p -> Gate 5\np -> "p (2)."\n')
    assert edges == {("p", "Gate 5"), ("p", "p (2).")}


@pytest.mark.parametrize("separator", [" ", ",", "\t", "->"])
def test_padding_takes_linear_time(separator, read_text):
    padding = " " * 3000
    start = time.process_time()
    assert read_text(f"{padding}p{padding}{separator}q{padding}\n" * 20) == {("p", "q")}
    assert time.process_time() - start < 0.5


def test_a_missing_file_is_an_input_error():
    with pytest.raises(InputError, match="missing.txt"):
        edge_list.read_edges("missing.txt")


REFUSED = {
    "nothing is a graph": ("# nothing\n\n", "no edges"),
    "a header is a graph": ("from,to\n", "no edges"),
    "half an edge is dropped": ("p,q\nNew York,\n", "line 2: expected a source"),
    "R's missing value is a node": ('"from","to"\n1,2\n3,NA\n', "line 3: .* NA"),
    "a name is cut at its space": ("p q\nq New Boston\n", "line 2: 'Boston'"),
    "a word is a weight": ("from to weight\nNew York Boston\n", "line 2: 'Boston'"),
    "a second neighbour is a weight": ("5 6\n6 7 8\n", "line 2: '8'"),
    "a relation is a node": ("5 binds 6\n", "line 1: '6'"),
    "an index is guessed": ("0,5,6\n1,6,7\n", "line 1: an index or weights"),
    "a weighted chain is an index": ("from,to\n1,2,9\n2,3,4\n", "line 2: an index or weights"),
    "weights are targets": ("from,to\n1,3,9\n2,3,4\n", "line 2: an index or weights"),
    "a row of only a comment crashes": ("p q\n, #r\nx y\n", "line 2: expected a source"),
    "a cell without a heading is dropped": ("from,to\n5,6,7\n", "line 2: '7'"),
    "a third node is dropped": ("from,to,via\n5,6,7\n", "line 2: '7'"),
    "a flag for direction is dropped": ("from,to,oneway\np,q,0\n", "line 2: '0'"),
    "a direction in a note is dropped": ("from,to,label\np,q,both\n", "line 2: 'both'"),
    "one of two targets is chosen": ("from,to,dest\np,q,r\n", "line 1: keep one"),
    "an edge is taken for a header": ("start end\nend p\n", "line 1: a header or an edge"),
    "a weighted edge is a header": ("start,end,5\np,q,1\n", "line 1: a header or an edge"),
    "an edge is taken for a title": ("p q\nstart end\nx y\n", "line 2: a header or an edge"),
    "half a header reverses the edges": ("target,regulator\nq,p\n", "line 1: an unknown header"),
    "a second header is an edge": (
        "from,to,id\np,q,1\nfrom,to,id\n",
        "line 1: a header or an edge",
    ),
    "a row is taken for a comment": ("p,q\n#tag,r\n", "line 2: a comment or a row"),
    "a commented header reverses the edges": (
        "# target source\nq p\n",
        "line 1: a comment or a row",
    ),
    "a name is cut at its #": ("p,q\nq,Team #red\n", "line 2: .* quote a name"),
    "separators mix": ("p q\nq r\nx y,z\n", "line 3: .* quote a name"),
    "an open quote consumes a name": ('p,"q\nq,r\n', "line 1: .* quote a name"),
    "R's escaped quote is lost": ('"p" "q\\"r"\n', "line 1: .* quote a name"),
    "a list is one name": ("p -> q, r\n", "line 1: .* quote a name"),
    "a group is one name": ("digraph {\np -> {q r}\n}", "line 2: .* quote a name"),
    "dir=back is dropped": ("digraph {\np -> q [dir=back]\n}", "line 2: .* quote a name"),
    "a broken line is dropped": ("digraph {\np ->\nq\n}", "line 2: expected `a -> b`"),
    "a port joins a name": ("digraph {\np:n -> q\n}", "line 2: expected `a -> b`"),
    "a weight joins a name": ("p -> q 5\nq -> r 2\n", "line 1: 'q 5': delete"),
    "a label joins a name": ("p -> q (2 h)\nq -> r\n", "line 1: .* delete any label"),
    "a full stop joins a name": ("p -> q\nq -> r.\n", "line 2: .* delete any label"),
    "a remark joins a name": ("p -> q by bus\nq -> r\n", "line 1: 'q by bus': delete"),
    "a count line is an edge": ("4 2\n1 4\n2 3\n", "line 1: a count line"),
    "a count line with edges first is an edge": ("2 4\n1 2\n4 3\n", "line 1: a count line"),
    "a count line above weights is an edge": ("3 2\n1 3 0.5\n2 1 0.5\n", "line 1: a count line"),
    "an unknown header is an edge": ("callee,caller\nq,p\nr,q\n", "line 1: an unknown header"),
    "a repeated unknown header is an edge": ("in,out\nq,p\nin,out\n", "line 1: an unknown"),
    "an index hides an unknown header": (",u,v\n0,7,8\n1,8,9\n", "line 1: an unknown header"),
    "a full-width comma gives no edges": ("東，西\n西，南\n", "line 1: .* ASCII separator"),
    "a comment on direction is dropped": ("# all undirected\np q\n", "line 1: write `# Undir"),
    "a title on direction is dropped": ("Undirected\nfrom,to\np,q\n", "line 2: make the title"),
    "a quoted line break shifts line numbers": ('from,to,note\np,q,"a\nb"\nr\n', "line 4: "),
    "a dash is a node": ("p - q\nq - 5\n", "line 1: 'q'"),
    "a double arrow goes one way": ("p <-> q\n", "line 1: .* quote a name"),
    "a left arrow is a node": ("5 <- 6\n", "line 1: '6'"),
    "two sets of ids merge": ("% bip unweighted\n1 1\n", "line 1: export"),
    "a matrix's size is an edge": ("%%MatrixMarket matrix\n5 5 1\n2 1 1\n", "line 1: export"),
    "a control character splits a node": ("p q\x7f\nq r\n", "line 1: .* plain UTF-8"),
    "default column labels are an edge": (",0,1\n0,p,q\n", "line 1: an unknown header"),
    "Latin-1 is garbled": ("p q\nq é".encode("latin-1"), "line 2: .* UTF-8"),
    "UTF-16 is garbled": ("p q".encode("utf-16-le"), "line 1: .* UTF-8"),
    "a line has no limit": ("p " + "q" * edge_list.MAX_LINE_LENGTH, "line 1: .*10,000"),
    "a file has no limit": ("p q\n" * (edge_list.MAX_FILE_LENGTH // 4 + 1), "over 2,000,000"),
}


@parametrize_cases(REFUSED)
def test_an_ambiguous_file_is_refused_with_its_line(case, read_text):
    content, message = case
    with pytest.raises(InputError, match=message):
        read_text(content)


names = st.text(st.sampled_from("pé東 ,;\"'#%{}[]=<->→:/\\\t1"), min_size=1, max_size=6)


@SEEDED
@given(
    st.sets(st.tuples(*[names.map(lambda name: f"x{name}x")] * 2), min_size=1, max_size=4),
    st.sampled_from(" \t,;"),
)
def test_punctuation_within_quotes_is_never_syntax(tmp_path, edges, delimiter):
    with open(tmp_path / "edges.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([("from", "to"), *sorted(edges)])
    expected = {tuple(" ".join(name.split()) for name in edge) for edge in edges}
    assert edge_list.read_edges(tmp_path / "edges.csv") == expected


pieces = [*'p01 ,;\t\n\n"#%{}[]', "->", "from", "to", "weight", "pp", "% sym\n", "digraph {"]


@SEEDED
@given(st.lists(st.sampled_from(pieces), max_size=14).map("".join))
def test_no_text_gives_a_traceback_or_a_blank_node(read_text, text):
    try:
        assert all(u and v for u, v in read_text(text))
    except InputError as error:
        assert "\n" not in str(error) and str(error).startswith("line ") or "no edges" in str(error)

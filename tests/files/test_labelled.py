import json

from tests.support.learning_rig import LearningRig
from tierline.project.project import Project

RULES = [{"route": ["learned", "frontier"], "floor": {"min_accuracy": 0.9}}]


def test_a_complaint_mends_a_complaint_and_leaves_evidence_alone(shared_servers, tmp_path):
    with LearningRig(shared_servers, tmp_path, RULES, strong=None) as rig:

        def labels_after(source, *rows):
            (tmp_path / "in.csv").write_text("\n".join(["text,label", *rows]))
            done = rig.cli("learned", "import", "sort/classify", "in.csv", "--source", source)
            assert done.exit_code == 0, done.output
            query = "SELECT label FROM tierline.examples ORDER BY text"
            return [row["label"] for row in rig.sql(query)]

        labels_after("sample", "a,first")
        labels_after("complaint", "b,first")
        assert labels_after("complaint", "a,second", "b,second") == ["first", "second"]
        assert labels_after("sample", "a,third") == ["third", "second"]


def test_a_configs_examples_name_their_encoding(tmp_path, caplog):
    (tmp_path / "in.csv").write_bytes("text,label\nGdzie jest przesyłka?,a\n".encode("cp1250"))
    examples = {"guessed": "in.csv", "given": {"file": "in.csv", "encoding": "cp1252"}}
    (tmp_path / "tierline.yaml").write_text(json.dumps({"learning": {"examples": examples}}))
    texts = [Project(tmp_path).examples(key)[0][0] for key in examples]
    assert texts == ["Gdzie jest przesyłka?", "Gdzie jest przesy³ka?"]
    assert "cp1250, and line 2 reads 'Gdzie jest przesyłka?,a'" in caplog.text
    assert "give `encoding: NAME`" in caplog.text

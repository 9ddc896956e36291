"""Every table is read rightly, or the run stops and names a flag that gives the right value."""

import json
import math
import re
import shlex
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import softmax
from worlds import only

import calibrant as cb


def nll(*probabilities):
    return -float(np.mean(np.log(probabilities)))


def table(header, row, rows):
    return "\n".join([header, *(row.format(**cells) for cells in rows)]) + "\n"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(files):
    for name, content in ({"p.csv": files} if isinstance(files, str) else files).items():
        if isinstance(content, dict):
            np.savez(name, **content)
        elif isinstance(content, pa.Table):
            pq.write_table(content, name)
        else:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def figures(cli, arguments):
    (model,) = cli("evaluate", *shlex.split(arguments), "--json").json["models"].values()
    return float(model["losses"]["log"]["raw"]["mean"]), model["observations"], model["documents"]


def assert_figures(found, right):
    """`right` is the log loss, or that with the number of observations and perhaps of documents."""
    right = right if isinstance(right, tuple) else (right,)
    assert found[: len(right)] == pytest.approx(right, abs=1e-6)


# p is the probability of class 1 and y the label. x is a feature, and c the confidence in the predicted label.
BINARY = [
    {"p": p, "q": round(1 - p, 1), "y": y, "x": x, "said": int(p > 0.5), "c": max(p, round(1 - p, 1))}
    for p, y, x in [(0.9, 1, 0), (0.3, 0, 1), (0.6, 0, 1), (0.8, 1, 0), (0.2, 0, 0), (0.7, 1, 1)]
]
BINARY = [row | {"own": row["p" if row["y"] else "q"], "word": ("No", "Yes")[row["y"]]} for row in BINARY]
BINARY_LOSS, AS_WRITTEN = (nll(*(row[key] for row in BINARY)) for key in ("own", "p"))
FEATURE_LOSS = nll(*(row["p" if row["x"] else "q"] for row in BINARY))
TREES = [
    {"a": a, "b": round(1 - a, 1), "said": "elm" if a > 0.5 else "oak", "y": y, "n": n}
    for n, (a, y) in enumerate([(0.9, "elm"), (0.3, "oak"), (0.6, "oak"), (0.2, "oak")], 1)
]
TREES_LOSS = nll(0.9, 0.7, 0.4, 0.8)
GROUPS = [{"g": g, "s": -1 - g - at / 10, "at": at} for g in range(4) for at in range(3)]
MODEL = {"m.csv": "word,count\nfox,6\nowl,3\nRoute 66,1\nRoute,2\n404,4\n6,1\n3,1\nfox ,2\n"}  # of 20
CYCLE = (np.arange(10) + np.arange(2)[:, None]) % 3
NEXT = np.log(np.array([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])[CYCLE])  # predicts the next of the cycle
SPARK = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)


def binary(header, row):
    return table(header, row, BINARY)


def simulate_binary():
    """Return 2,500 rows like `BINARY`, in the order of their predicted and then their true labels."""
    rng, words = np.random.default_rng(0), ("ham", "spam")
    chances = rng.uniform(0.02, 0.98, 2500).round(3).tolist()
    rows = [{"p": p, "q": round(1 - p, 3), "y": int(rng.random() < p), "said": int(p > 0.5)} for p in chances]
    rows = [row | {"c": max(row["p"], row["q"]), "word": words[row["y"]], "guess": words[row["said"]]} for row in rows]
    return sorted(rows, key=lambda row: (-row["said"], -row["y"]))


MANY = simulate_binary()
MANY_LOSS = nll(*(row["p" if row["y"] else "q"] for row in MANY))

READ = {
    "confidence in sorted rows": (table("y_true,y_pred,y_prob", "{y},{said},{c}", MANY), "", MANY_LOSS),
    "a pipeline's label and score": (table("true_label,label,score", "{word},{guess},{c}", MANY), "", MANY_LOSS),
    "the probability of class 0": (binary("label,prob_0", "{y},{q}"), "", BINARY_LOSS),
    "a class named A": ("FTR,prob_H,prob_D,prob_A\nA,.5,.3,.2\nD,.5,.4,.1\n", "", nll(0.2, 0.4)),
    "logits beside their probabilities": ("y,logit_0,logit_1,p_0,p_1\n0,2,2,.5,.5\n1,3,3,.5,.5\n", "", math.log(2)),
    "labels of -100": ("doc,label,logprob\n1,-100,0\n1,7,-1\n1,-100,-9\n2,4,-3\n", "", (2, 2)),
    "an odd digit in another column": (table("elm,oak,label,unit", "{a},{b},{y},²", TREES), "", TREES_LOSS),
    "a flag names the truth": (
        binary("away,chance,won", "{x},{p},{y}"),
        "--column chance --text-column won --values positive",
        BINARY_LOSS,
    ),
    "the only binary column": (binary("had_blight,blight_proba", "{y},{p}"), "--values positive", BINARY_LOSS),
    "predictions show class 1": (binary("true_label,predicted_label,probability", "{y},{said},{p}"), "", BINARY_LOSS),
    "predictions show confidence": (
        binary("target,prediction_label,prediction_score", "{y},{said},{c}"),
        "",
        BINARY_LOSS,
    ),
    "predictions show the true class": (binary("y_true,y_pred,prob", "{y},{said},{own}"), "", BINARY_LOSS),
    "confidence in words": (table("label,pred,confidence", "{y},{said},0.8", TREES), "", nll(0.8, 0.8, 0.2, 0.8)),
    "prob repeats a class": (binary("No,Yes,prob,truth", "{q},{p},{p},{word}"), "", BINARY_LOSS),
    "confidence beside the classes": (binary("label,probability,p_0,p_1", "{y},{c},{q},{p}"), "", BINARY_LOSS),
    "labels from savetxt": (binary("proba_0,proba_1,label", "{q:.18e},{p:.18e},{y:.18e}"), "", BINARY_LOSS),
    "lists in CSV": (binary("label,probs", '{y},"[{q}, {p}]"'), "", BINARY_LOSS),
    "lists as NumPy prints them": (binary("label,probs", "{y},[{q}  {p} ]"), "", BINARY_LOSS),
    "one logit": (
        table("label,logit", "{y},{z}", [row | {"z": math.log(row["p"] / row["q"])} for row in BINARY]),
        "",
        BINARY_LOSS,
    ),
    "a tiny unrelated column": (table("label,elm,oak,rate", "{y},{a},{b},0.0001", TREES), "", TREES_LOSS),
    "a logit of no class": ("label,logit_0,logit_1,logit_max\n0,0,0,0\n1,1,1,1\n", "", math.log(2)),
    "tidymodels": (
        table("id,.pred_elm,.pred_oak,.row,.pred_class,species,.config", "Fold{b},{a},{b},{n},{said},{y},m", TREES),
        "",
        (TREES_LOSS, 4, 4),
    ),
    "caret": (
        table('"","pred","obs","elm","oak","rowIndex","Resample"', '"{n}","{said}","{y}",{a},{b},{n},"Fold1"', TREES),
        "",
        TREES_LOSS,
    ),
    "punctuation in classes": ("label,prob_<=50K,prob_>50K\n<=50K,.8,.2\n>50K,.3,.7\n", "", nll(0.8, 0.7)),
    "classes named like numbers": ("250.1,401.9,label\n0.75,0.25,250.1\n0.5,0.5,401.9\n", "", nll(0.75, 0.5)),
    "a header of 8,000 classes": (
        ",".join(["label", *(f"species_number_{i}" for i in range(8000))]) + "\nspecies_number_7" + ",0.000125" * 8000,
        "",
        math.log(8000),
    ),
    "a line break in the header": ('"Word\nas shown","Log\nprob"\nfox,-1\nowl,-3\n', "", (2, 2)),
    "tabs, and spaces in cells": ("item\tnll\tmodel name\nitem 7\t1\tgpt2\nitem 8\t3\tgpt2\n", "", (2, 2)),
    "prob shows bits": ("word,prob,surprisal\nfox,0.25,2.0\nowl,0.0625,4.0\n", "", nll(0.25, 0.0625)),
    "two columns that agree": (f"word,logprob,surprisal\nfox,-1,{1 / math.log(2)}\nowl,-3,{3 / math.log(2)}\n", "", 2),
    "a name that says base 2": (
        "word,total_surprisal_base2\nfox,2\nowl,4\n",
        "--column total_surprisal_base2",
        3 * math.log(2),
    ),
    "first tokens as 0": ("doc,word,logprob\n1,A,0.0\n1,fox,-4\n2,An,0.0\n2,owl,-8\n3,A,0.0\n3,hen,-6\n", "", (6, 3)),
    "first tokens as -1": ("doc,word,nll\n1,A,-1\n1,fox,4\n2,An,-1\n2,owl,8\n3,A,-1\n3,hen,6\n", "", (6, 3)),
    "zeros among scores": ("doc,nll\n1,4\n1,0\n1,2\n2,3\n2,0\n2,3\n", "", (2, 6)),
    "ids that repeat": (table("id,logprob", "{g},{s}", GROUPS), "", (2.6, 12, 4)),
    "a group under another name": (table("prompt_id,token_id,logprob", "{g},{at},{s}", GROUPS), "", (2.6, 12, 4)),
    "the largest of nested groups": (
        table("session_id,user_id,logprob", "{g}{at:.0f},{g},{s}", GROUPS * 2),
        "",
        (2.6, 24, 4),
    ),
    "a sentence beside its words": (table("sentence,word,logprob", "It is {g},w,{s}", GROUPS), "", (2.6, 12, 4)),
    "a mask beside rows": ("logprob,loss_mask\n-1,1\n,0\n-3,True\n", "", (2, 2)),
}
READ = {name: (content, f"p.csv {flags}", right) for name, (content, flags, right) in READ.items()} | {
    "masks beside lists": (
        {
            "r.jsonl": lines(
                {"logprobs": [-1, 0, -3], "loss_mask": [1, 0, 1], "attention_mask": [1, 1, 1]},
                {"logprobs": [-2, None], "loss_mask": [1, 1], "attention_mask": [1, 0]},
            )
        },
        "r.jsonl",
        (2, 3, 2),
    ),
    "a matrix of scores with a mask": (
        {"r.npz": {"logprobs": [[-1, -3.0], [-2, 0]], "response_mask": [[1, 1], [1, 0]]}},
        "r.npz",
        (2, 3, 2),
    ),
    "a mask beside logits": (
        {"r.npz": {"logits": np.log([[[0.5, 0.5], [0.9, 0.1]]]), "labels": [[0, 1]], "response_mask": [[1, 0]]}},
        "r.npz",
        (math.log(2), 1),
    ),
    "lengths beside logits": (
        {"r.npz": {"logits": np.log([[[0.5, 0.5], [0.9, 0.1]]]), "labels": [[0, 1]], "lengths": [1]}},
        "r.npz",
        (math.log(2), 1),
    ),
    "a shard with one more column": (
        {"f0.csv": "user_id,nll\n5,1\n7,2\n", "f1.csv": "user_id,nll,note\n7,3,a\n5,2,b\n"},
        "'f?.csv'",
        (2, 4, 2),
    ),
    "a short last shard of counts": (
        MODEL | {"d0.txt": "fox 3\nowl 2\n", "d1.txt": "Route 1\n"},
        "m.csv --data 'd?.txt'",
        (nll(0.3, 0.3, 0.3, 0.15, 0.15, 0.1), 6),
    ),
    "ranks that start anywhere": (
        MODEL | {"d.txt": "101\tfox\t1\n102\towl\t1\n103\tRoute\t1\n"},
        "m.csv --data d.txt",
        nll(0.3, 0.15, 0.1),
    ),
    "unshifted labels": ({"r.npz": {"predictions": NEXT, "label_ids": CYCLE}}, "r.npz", (nll(0.8), 18, 2)),
    "shifted labels": ({"r.npz": {"logits": NEXT[:, :-1], "labels": CYCLE[:, 1:]}}, "r.npz", (nll(0.8), 18, 2)),
    "one shift for all shards": (
        {"r1.npz": {"logits": NEXT[:1, :2], "labels": CYCLE[:1, :2]}, "r2.npz": {"logits": NEXT, "labels": CYCLE}},
        "'r?.npz'",
        (nll(0.8), 19, 3),
    ),
    "one logit in an array": ({"r.npz": {"logits": [[math.log(4)], [0.0]], "labels": [1, 0]}}, "r.npz", nll(0.8, 0.5)),
    "groups beside logits": (
        {"r.npz": {"logits": np.zeros((4, 3)), "y": [0, 1, 2, 0], "user_id": [5, 5, 7, 7]}},
        "r.npz",
        (math.log(3), 4, 2),
    ),
    "Spark's vectors": (
        {
            "p.parquet": pa.table(
                {"label": [1.0, 0.0], "probability": pa.array([{"type": 1, "values": [0.2, 0.8]}] * 2, SPARK)}
            )
        },
        "p.parquet",
        nll(0.8, 0.2),
    ),
    "UUIDs": (
        {
            "p.parquet": pa.table(
                {"id": pa.array([uuid.UUID(int=n).bytes for n in (255, 255, 2)], pa.uuid()), "nll": [1, 2, 3]}
            )
        },
        "p.parquet",
        (2, 3, 2),
    ),
    "one numbering for all shards": (
        {
            "f0.csv": "label,p_elm,p_fir,p_oak\n1,.8,.1,.1\n2,.1,.8,.1\n",
            "f1.csv": "label,p_elm,p_fir,p_oak\n3,.1,.1,.8\n",
        },
        "'f?.csv'",
        (nll(0.8), 3),
    ),
    "a document that two shards share": (
        {"f0.csv": "doc,nll\n0,1\n1,2\n", "f1.csv": "doc,nll\n1,3\n2,2\n"},
        "'f?.csv'",
        (2, 4, 3),
    ),
    "a space after each comma": (
        MODEL | {"d.csv": 'id, word\n1, fox\n2, "owl"\n'},
        "m.csv --data d.csv",
        nll(0.3, 0.15),
    ),
    "sorted counts as data": (MODEL | {"d.txt": "fox 3\nowl 1\n"}, "m.csv --data d.txt", (nll(0.3, 0.3, 0.3, 0.15), 4)),
    "uniq's counts as data": (
        MODEL | {"d.txt": "      1 404\n      3 6\n"},
        "m.csv --data d.txt",
        (nll(0.2, 0.05, 0.05, 0.05), 4),
    ),
    "a list of frequencies": (
        MODEL | {"d.csv": "rank,word,freq\n1,fox,3\n2,owl,1\n"},
        "m.csv --data d.csv",
        (nll(0.3, 0.3, 0.3, 0.15), 4),
    ),
    "the only numbers of a model": (
        {"m.csv": "lemma,hits\nfox,3\nowl,1\n", "d.txt": "fox\n"},
        "m.csv --data d.txt",
        nll(0.75),
    ),
    "counts that repeat beside ids": (
        {"m.txt": "2 404\n1 200\n1 301\n", "d.txt": "404\n"},
        "m.txt --data d.txt",
        nll(0.5),
    ),
    "a model in bits": (
        {"m.csv": "word,surprisal\nfox,1\nowl,2\nhen,2\n", "d.txt": "owl\n"},
        "m.csv --data d.txt",
        nll(0.25),
    ),
    "a mask beside data": (
        MODEL | {"d.csv": "word,keep\nfox,1\nowl,0\n"},
        "m.csv --data d.csv --mask-column keep",
        (nll(0.3), 1),
    ),
}


@pytest.mark.parametrize("name", READ)
def test_a_table_with_one_reading_is_read(cli, name):
    files, arguments, right = READ[name]
    write(files)
    assert_figures(figures(cli, arguments), right)


RESTARTING = {name: table("doc,logprob", "{g},{s}", GROUPS[:6]) for name in ("f0.csv", "f1.csv")}
TOP_K = lines(*({"target": at, "probs": [0.3, 0.2]} for at in (0, 1)))
PERMUTED = table(
    "label,p_oak,p_elm",
    "{y},{a},{b}",
    [{"y": at // 2 % 2, "a": 0.2 + at // 2 % 2 * 0.6, "b": 0.8 - at // 2 % 2 * 0.6} for at in range(40)],
)

# Each has its files, its arguments, and the figures for each flag that the refusal must name.
ASKED = {
    "prob beside two words": (
        table("kind,prob", "{word},{p}", MANY),
        "p.csv",
        {"--values positive": MANY_LOSS, "--values prob": nll(*(row["p"] for row in MANY))},
    ),
    "a predicted Label": (
        table("churn,Label,Score_0,Score_1", "{y},{said},{q},{p}", MANY),
        "p.csv",
        {"--text-column churn": MANY_LOSS},
    ),
    "a predicted Label with its score": (
        table("churn,Label,Score", "{y},{said},{c}", MANY),
        "p.csv",
        {"--text-column churn": MANY_LOSS},
    ),
    "a prior beside the output": (
        binary("y_true,y_prob,prior_0,prior_1", "{y},{p},0.6,0.4"),
        "p.csv",
        {"--column y_prob": BINARY_LOSS, "--format classes": nll(0.6, 0.4)},
    ),
    "sorted rows, and columns in another order": (
        table("p_spam,p_ham,label", "{p},{q},{y}", MANY),
        "p.csv",
        {"--labels-from 0": nll(*(row["q" if row["y"] else "p"] for row in MANY))},
    ),
    "padding that starts late": (
        {"r.jsonl": lines(*[{"nll": [2, 2]}] * 1200, *[{"nll": [2, 0]}] * 400)},
        "r.jsonl",
        {"--zeros drop": 2, "--zeros keep": 1.75},
    ),
    "a mask of padding": ("nll,is_padding\n1,0\n3,1\n", "p.csv", {"--mask-column not:is_padding": 1}),
    "ids that both files have": (
        {"f0.csv": "id,nll\n7,1\n3,2\n", "f1.csv": "id,nll\n3,3\n7,2\n"},
        "'f?.csv'",
        {"--document-column file,id": (2, 4, 4), "--document-column id": (2, 4, 2)},
    ),
    "a blank document": ("user_id,nll\n1,1\n1,2\n,3\n2,2\n", "p.csv", {"--document-column none": (2, 4, 4)}),
    "a feature beside the truth": (
        binary("grafted,blight,risk", "{x},{y},{p}"),
        "p.csv --values positive",
        {"--text-column blight": BINARY_LOSS, "--text-column grafted": FEATURE_LOSS},
    ),
    "two usual names of the truth": (
        binary("label,target,y_prob", "{x},{y},{p}"),
        "p.csv",
        {"--text-column target": BINARY_LOSS, "--text-column label": FEATURE_LOSS},
    ),
    "a label in words beside its number": (
        binary("label,code,y_prob", "rust{y}x,{y},{p}"),
        "p.csv",
        {"--text-column code": BINARY_LOSS},
    ),
    "labels that may be predicted": ("wt,A,P,Q\nA,.6,.2,.2\nQ,.2,.2,.6\n", "p.csv", {"--text-column wt": nll(0.6)}),
    "prob beside a binary label": (
        binary("label,prob", "{y},{p}"),
        "p.csv",
        {"--values positive": BINARY_LOSS, "--values prob": AS_WRITTEN},
    ),
    "prob beside a binary column": (
        binary("is_spam,prob", "{y},{p}"),
        "p.csv",
        {"--values positive": BINARY_LOSS, "--values prob": AS_WRITTEN},
    ),
    "a score beside a binary label": (
        binary("y_true,y_score", "{y},{p}"),
        "p.csv",
        {"--column y_score --values positive": BINARY_LOSS, "--column y_score --values prob": AS_WRITTEN},
    ),
    "confidence given as class 1": (
        binary("target,pred,score", "{y},{said},{c}"),
        "p.csv --values positive",
        {"--values confidence": BINARY_LOSS},
    ),
    "confidence among three classes": (
        "y_true,y_pred,prob\nelm,elm,.9\noak,elm,.9\nfir,fir,.8\n",
        "p.csv",
        {"--values prob": nll(0.9, 0.9, 0.8)},
    ),
    "a loss that disagrees": (
        table("elm,oak,label,loss", "{a},{b},{y},2", TREES),
        "p.csv",
        {"--format classes": TREES_LOSS, "--column loss": 2},
    ),
    "two sets of predictions": ("label,a_0,a_1,b_0,b_1\n0,.2,.8,.4,.6\n", "p.csv", {"--column b_": nll(0.4)}),
    "two columns of scores": ("logprob,nll\n-1,2\n-3,8\n", "p.csv", {"--column logprob": 2, "--column nll": 5}),
    "no usual name": ("a,b\n-1,5\n-3,6\n", "p.csv --values logprob", {"--column a": 2}),
    "labels from 0 or from 1": (
        "elm,fir,oak,label\n.8,.1,.1,1\n.1,.7,.2,2\n",
        "p.csv",
        {"--labels-from 1": nll(0.8, 0.7), "--labels-from 0": nll(0.1, 0.2)},
    ),
    "columns in another order": (PERMUTED, "p.csv", {"--labels-from 0": nll(0.2)}),
    "bits or nats": ("word,surprisal\nfox,1\nowl,3\n", "p.csv", {"--log-base 2": 2 * math.log(2), "--log-base e": 2}),
    "pandas' header": (
        "0\n-1.5\n-2.5\n",
        "p.csv",
        {"--column 0": (2, 2), "--zeros drop": (2, 2), "--zeros keep": (4 / 3, 3)},
    ),
    "zeros where documents start": (
        "doc,nll\n1,0\n1,0\n1,2\n2,0\n2,8\n",
        "p.csv",
        {"--zeros drop": (5, 2), "--zeros keep": (2, 5)},
    ),
    "zeros as padding": (
        {"r.jsonl": lines({"nll": [1, 0, 0]}, {"nll": [2, 3, 0]})},
        "r.jsonl",
        {"--zeros drop": (2, 3), "--zeros keep": (1, 6)},
    ),
    "a model without data": (
        "word,prob\nfox,0.75\nowl,0.25\n",
        "p.csv",
        {"--values prob": nll(0.75, 0.25), "--data p.csv": nll(0.75, 0.75, 0.75, 0.25)},
    ),
    "frequencies beside scores": (
        "word,nll,freq\nthe,1,9\nowl,3,1\n",
        "p.csv",
        {"--weight-column freq": 1.2, "--weight-column none": 2},
    ),
    "weights beside classes": ("label,p0,p1,count\n0,.2,.8,5\n", "p.csv", {"--weight-column none": nll(0.2)}),
    "a mask of either kind": ("nll,mask\n1,1\n3,0\n", "p.csv", {"--mask-column mask": 1, "--mask-column none": 2}),
    "an id of unknown meaning": (
        table("store_id,logprob", "{g},{s}", GROUPS),
        "p.csv",
        {"--document-column store_id": (2.6, 12, 4), "--document-column none": (2.6, 12, 12)},
    ),
    "groups that cross": (
        table("user_id,story_id,logprob", "{g},{at},{s}", GROUPS),
        "p.csv",
        {
            "--document-column story_id": (2.6, 12, 3),
            "--document-column story_id,user_id": (2.6, 12, 12),
            "--document-column none": (2.6, 12, 12),
        },
    ),
    "ids that restart": (
        RESTARTING,
        "'f?.csv'",
        {"--document-column file,doc": (1.6, 12, 4), "--document-column doc": (1.6, 12, 2)},
    ),
    "a blank after the first": (
        "word,nll,k\nA,,1\nfox,1,1\nAn,,2\nowl,3,2\n",
        "p.csv",
        {"--document-column k": (2, 2, 2)},
    ),
    "listed choices": (
        {"r.jsonl": TOP_K},
        "r.jsonl",
        {"--values logits": nll(*softmax([0.3, 0.2])), "--format table": (nll(0.3, 0.2), 4, 2)},
    ),
    "the top of an array": (
        {"r.npz": {"logprobs": np.log([[0.3, 0.1]]), "y": [0]}},
        "r.npz",
        {"--values logits": nll(0.75)},
    ),
    "labels that are the inputs": (
        {"r.npz": {"logits": NEXT[:, :3], "labels": CYCLE[:, :3], "input_ids": CYCLE[:, :3]}},
        "r.npz",
        {"--shift": (nll(0.8), 4), "--no-shift": (nll(0.1), 6)},
    ),
    "flat labels that are unshifted": (
        {"r.npz": {"logits": NEXT.reshape(-1, 3), "labels": CYCLE.ravel()}},
        "r.npz",
        {"--no-shift": nll(0.1)},
    ),
    "positive numbers": ("0.5\n0.25\n", "p.csv", {"--values nll": 0.375, "--values prob": nll(0.5, 0.25)}),
    "a surprisal that is negative": ("nll\n-1\n-3\n", "p.csv", {"--values logprob": 2}),
    "a total": ("word,nll\nfox,1\nowl,3\nTotal,4\n", "p.csv", {"--total-row drop": 2, "--total-row keep": 8 / 3}),
    "another encoding": ({"p.csv": "word,nll\ncafé,2\n".encode("cp1252")}, "p.csv", {"--encoding cp1252": 2}),
    "a count with a mark": ("nll,count\n1,1.000\n3,3\n", "p.csv", {"--decimal .": 2.5, "--decimal ,": 1009 / 1003}),
}
DATA = {
    "a sentence beside a label": (
        "sentence,label\nfox,owl\n",
        {"--text-column sentence": nll(0.3), "--text-column label": nll(0.15)},
    ),
    "outcomes that end in a number": (
        "Route 66\n",
        {"--format lines": nll(0.05), "--weight-column last": (nll(0.1), 66), "--weight-column none": (nll(0.1), 1)},
    ),
    "counts on either side": (
        "6 404\n404 3\n",
        {
            "--weight-column first": (nll(*[0.2] * 6, *[0.05] * 404), 410),
            "--weight-column last": (nll(*[0.05] * 404, *[0.2] * 3), 407),
            "--format lines": math.inf,
        },
    ),
    "one odd line": ("Route\nfox 600\nowl 300\nhen 100\n", {"--format lines": (math.inf, 4)}),
    "a FASTA file": (">sp|P1\nMKTAYIAKQRQISFVK\n", {"--format lines": (math.inf, 2)}),
    "spaces after a word": ("fox \nowl\n", {"--spaces drop": nll(0.4, 0.15), "--spaces keep": nll(0.1, 0.15)}),
    "frequencies of running words": (
        "word,freq\nfox,9\nfox,9\nowl,1\nowl,1\n",
        {"--weight-column none": nll(0.3, 0.15), "--weight-column freq": (nll(*[0.3] * 9, 0.15), 20)},
    ),
    "counts under another name": (
        "word,hits\nfox,3\nowl,1\n",
        {"--weight-column hits": (nll(0.3, 0.3, 0.3, 0.15), 4), "--weight-column none": nll(0.3, 0.15)},
    ),
    "probabilities that are no target": (
        "word,prob\nfox,0.9\nowl,0.9\n",
        {"--weight-column none": nll(0.3, 0.15), "--weight-column prob": nll(0.3, 0.15)},
    ),
    "shares for draws": (
        "word,count\nfox,1.5\nowl,0.5\n",
        {"--values prob": nll(0.3, 0.3, 0.3, 0.15), "--weight-column none": nll(0.3, 0.15)},
    ),
}
for title, (content, readings) in DATA.items():
    name = "d.csv" if "," in content else "d.txt"
    ASKED[title] = (MODEL | {name: content}, f"m.csv --data {name}", readings)


@pytest.mark.parametrize("name", ASKED)
def test_a_refusal_names_each_flag_and_each_gives_its_reading(cli, name):
    files, arguments, readings = ASKED[name]
    write(files)
    error = cli("evaluate", *shlex.split(arguments), status=2).err
    assert error.count("\n") == 1 and len(error) < 260
    for flags, right in readings.items():
        assert all(flag in error for flag in re.findall(r"--[\w-]+", flags))
        if "--column" not in flags or "--values" in flags:
            assert flags.split()[-1] in error or flags.split()[-1] in ("k", "p.csv", "churn")
        assert_figures(figures(cli, f"{arguments} {flags}"), right)


@pytest.mark.parametrize(
    ("files", "arguments", "cause"),
    [
        (
            binary("away,chance,won", "{x},{p},{y}") + "0,.6,0.5\n",
            "p.csv --column chance --text-column won --values positive",
            "'0.5' is not 0 or 1",
        ),
        (binary("away,chance,won", "{x},{p},{y}") + "0,.6,0.5\n", "p.csv --values positive", "won or away"),
        ("p_a,p_a_came,p_b,p_b_came,p_c,p_c_came\n.5,1,.3,0,.2,0\n.2,0,.3,0,.5,1\n", "p.csv", "--soft-labels"),
        ("user_id,logprob\n1,\n1,-1\n2,-1\n2,-1\n3,-1\n3,-1\n", "p.csv", "row 1"),
        (
            {"r.jsonl": lines(*({"y_true": 1, "labels": list(order), "scores": [0.6, 0.4]} for order in ("ab", "ba")))},
            "r.jsonl",
            "items listed",
        ),
        ({"r.jsonl": lines(*[{"nll": 1}] * 17_000, {"nll": 9, "loss_mask": 0})}, "r.jsonl", "only its later rows"),
        (MODEL | {"d.txt": "fox\tNOUN\t3\nowl\tNOUN\t1\n"}, "m.csv --data d.txt", "add a header"),
        ("id,elm,oak\na,.7,.3\n", "p.csv", "true label"),
        ("inst#,actual,predicted,error,distribution,\n1,1:elm,1:elm,,*0.9,0.1\n", "p.csv", "Weka"),
        ("-0.5 -1.5\n-2.0 -0.25\n", "p.csv", "one score to a line"),
        ("y_true,y_pred,logprob\nelm,oak,-0.1\noak,oak,-0.2\n", "p.csv", "confidence in the predicted class"),
        ({"r.jsonl": lines(*[{"target": 1, "items": [7, 1], "probs": [0.6, 0.4]}] * 2)}, "r.jsonl", "items listed"),
        ({"r.jsonl": lines({"nll": [1, 2], "loss_mask": [1]})}, "r.jsonl", "one item for each"),
        ({"m.txt": "owl 6 n\nlate 1 ad\n", "d.txt": "owl\n"}, "m.txt --data d.txt", "add a header"),
        ("nll\n1\n2\n" + "\0" * 9, "p.csv", "damaged"),
        ({"p.parquet": pa.table([[1], [2]], ["nll", "nll"])}, "p.parquet", "two columns are named"),
        ("nll\n1\n", "p.csv --targets missing.npy", "cannot read missing.npy"),
        ("nll\n1\n", "p.csv --renormalise", "--renormalise applies to none"),
        ("nll\n1\n", "p.csv --no-shift", "--no-shift applies to none"),
        ("nll\n1\n", "p.csv --sheet A", "--sheet 'A' applies to none"),
        ("prob\n0.1\n", "p.csv --log-base 2", "--log-base '2' applies to none"),
        (MODEL | {"d.txt": "fox\n"}, "m.csv --data d.txt --weight-column cuont", "'cuont' applies to none"),
        (MODEL | {"d.txt": "fox\n"}, "m.csv --data d.txt --document-column doc", "'doc' applies to none"),
        (
            MODEL | dict.fromkeys(("a.csv", "b.csv"), "id,word\n0,fox\n1,owl\n"),
            "m.csv --data a.csv --data b.csv",
            "file,id",
        ),
    ],
)
def test_what_no_flag_can_settle_is_named(cli, files, arguments, cause):
    write(files)
    assert cause in cli("evaluate", *shlex.split(arguments), status=2).err


def test_a_flag_may_be_for_only_one_of_the_sources(cli):
    write({"a.csv": "prob\n0.25\n0.125\n", "b.csv": "surprisal\n2\n3\n"})
    assert cb.run(["a.csv", "b.csv"], log_base=2).comparisons[0].difference.mean == pytest.approx(0)


def test_a_changed_page_of_parquet_is_damage(cli):
    values = np.arange(1.0, 50)
    pq.write_table(pa.table({"nll": values}), "p.parquet", write_page_checksum=True, compression="none")
    write({"p.parquet": Path("p.parquet").read_bytes().replace(values[20].tobytes(), values[30].tobytes())})
    assert "damaged" in cli("evaluate", "p.parquet", status=2).err


def test_what_only_late_rows_show_settles_the_whole_source(cli):
    labels = np.repeat([1, 2, 3], 50_000)
    rows = np.where(labels[:, None] == [1, 2, 3], 0.8, 0.1)
    ids = np.arange(len(labels)) % 140_000
    pq.write_table(
        pa.table({"id": ids, "label": labels, "p_a": rows[:, 0], "p_b": rows[:, 1], "p_c": rows[:, 2]}), "p.parquet"
    )
    assert_figures(figures(cli, "p.parquet")[:2], (nll(0.8), 150_000))
    pq.write_table(pa.table({"id": ids, "nll": rows[:, 0]}), "s.parquet")
    assert only(cb.run("s.parquet")).source.columns["documents"] == "id"


def test_a_glob_does_not_pool_the_scores_of_two_models(cli):
    write(MODEL | {"n.csv": "word,count\nfox,1\n", "d.txt": "fox\n", "e.txt": "fox\nfox\n"})
    for model, data, output in (("m", "d", "a1"), ("m", "e", "a2"), ("m", "d", "b1"), ("n", "d", "b2")):
        cli("score", f"{model}.csv", "--data", f"{data}.txt", "-o", f"{output}.parquet")
    assert_figures(figures(cli, "'a?.parquet'"), (nll(0.3), 3))
    assert "pool them as one model" in cli("evaluate", "b?.parquet", status=2).err


def make_layouts():
    """Return tables of 60 rows, each as its columns and the options of a run."""
    rng = np.random.default_rng(0)
    rows = softmax(3 * rng.normal(size=(60, 3)), axis=1)
    y = (np.log(rows) + rng.gumbel(size=rows.shape)).argmax(axis=1)
    own, trees, p = rows[np.arange(60), y], np.array(["elm", "fir", "oak"]), rows[:, 0]
    by_name = dict(zip(trees, rows.T, strict=True))
    words = {"word": rng.choice(["fox", "owl", "hen"], 60)}
    return [
        (words | {"doc_id": np.arange(60) // 5, "logprob": np.log(own)}, {}),
        (words | {"id": np.arange(60) % 30, "prob": own, "surprisal": -np.log2(own)}, {}),
        ({"user_id": np.arange(60) % 7, "loss": -np.log(own), "loss_mask": np.arange(60) % 4 > 0}, {}),
        (by_name | {"label": trees[y], "pred": trees[rows.argmax(axis=1)]}, {}),
        (by_name | {"species": trees[y]}, {}),
        ({f"p_{name}": column for name, column in by_name.items()} | {"target": y + 1}, {}),
        ({f"logit_{at}": np.log(rows[:, at]) + 2 for at in range(3)} | {"y": y}, {}),
        ({"y_true": y == 0, "y_pred": p > 0.5, "probability": p}, {}),
        ({"won": (y == 0) * 1, "chance": p}, {"values": "positive"}),
        (words | {"count": rng.integers(1, 9, 60)}, {"sources": "m.csv"}),
        (words | {"doc": np.arange(60) // 3}, {"sources": "m.csv"}),
    ]


LAYOUTS = make_layouts()
UNRELATED = {
    "fraction": lambda rng: rng.random(60),
    "tiny": lambda rng: rng.random(60) * 1e-4,
    "flag": lambda rng: rng.integers(2, size=60),
    "grade": lambda rng: rng.integers(3, size=60),
    "age": lambda rng: rng.integers(18, 90, 60),
    "delta": lambda rng: -rng.random(60),
    "remark": lambda rng: rng.choice(["as it was before", "seen on the moor"], 60),
    "colour": lambda rng: rng.choice(["red", "blue"], 60),
}


def evaluate_shards(folder, columns, cuts, options):
    (folder / "m.csv").write_text("word,count\nfox,6\nowl,3\nhen,1\n")
    rows = [",".join(map(str, row)) for row in zip(*(column.tolist() for column in columns.values()), strict=True)]
    for number, (start, end) in enumerate(zip([0, *cuts], [*cuts, len(rows)], strict=True)):
        (folder / f"part{number}.csv").write_text("\n".join([",".join(columns), *rows[start:end]]))
    parts = str(folder / "part*.csv")
    model = only(cb.run(folder / "m.csv", parts) if "sources" in options else cb.run(parts, loss="log", **options))
    loss = model.losses["log"].raw
    return loss.mean, loss.low, loss.high, model.observations, model.documents


@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
@settings(max_examples=15)
@given(st.data())
def test_order_an_unrelated_column_and_shards_change_nothing_silently(tmp_path_factory, layout, drawn):
    columns, options = LAYOUTS[layout]
    right = evaluate_shards(tmp_path_factory.mktemp("whole"), columns, [], options)
    extra = drawn.draw(st.sampled_from([None, *UNRELATED]))
    changed = columns | ({extra: UNRELATED[extra](np.random.default_rng(1))} if extra else {})
    changed = {name: changed[name] for name in drawn.draw(st.permutations(list(changed)))}
    cuts = sorted(drawn.draw(st.sets(st.integers(1, 59), max_size=3)))
    try:
        found = evaluate_shards(tmp_path_factory.mktemp("cut"), changed, cuts, options)
    except cb.CalibrantError as error:
        # Only a second candidate, labels that go by position, or ids that start again with a file can stop it.
        assert re.search("--text-column|--column|--labels-from|file,", str(error))
        assert extra or "target" in columns or cuts
    else:
        assert found == pytest.approx(right, rel=1e-9)

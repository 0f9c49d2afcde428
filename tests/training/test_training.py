import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import compute_nmse_db, draw_guided_scene, draw_sparse_signals

import sparsefold as sf
from sparsefold.runtime.eager import seed_generator
from sparsefold.training.muon import Muon
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

CONFIG = TrainingConfig(steps=40, matrix_rate=0.1)


def create_regression(interrupt_at=None):
    with seed_generator(0):
        model = torch.nn.Linear(3, 2)
    calls = []

    def compute_error(rng):
        x = torch.tensor(rng.standard_normal((16, 3), np.float32))
        return (model(x) - x[:, :2] - 0.2).square().mean()

    def compute_loss(rng):
        calls.append(1)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return compute_error(rng)

    return (
        model,
        Objective(compute_loss, lambda: float(compute_error(np.random.default_rng(9)))),
        calls,
    )


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    uninterrupted, objective, _ = create_regression()
    history = train_module(uninterrupted, objective, CONFIG)
    assert history.best < history.untrained / 20
    config = replace(CONFIG, checkpoint=tmp_path / "run.checkpoint")
    with pytest.raises(KeyboardInterrupt):
        train_module(*create_regression(interrupt_at=28)[:2], config)
    resumed, objective, calls = create_regression()
    train_module(resumed, objective, config)
    assert len(calls) <= 15
    assert torch.equal(resumed.weight, uninterrupted.weight)


def test_rounds_repeat_until_gain_is_below_threshold(tmp_path):
    config = TrainingConfig(
        steps=10, matrix_rate=0.03, min_round_gain=0.01, checkpoint=tmp_path / "run.checkpoint"
    )
    history = train_module(*create_regression()[:2], replace(config, checkpoint=None))
    gains = -np.diff([history.untrained, *history.rounds, history.best])
    assert len(gains) > 2
    assert gains[:-1].min() > 0.01 >= gains[-1]
    assert history.steps == 10 * len(gains)
    with pytest.raises(KeyboardInterrupt):
        train_module(*create_regression(interrupt_at=21)[:2], config)
    assert train_module(*create_regression()[:2], config).best == history.best


def test_training_restores_best_validated_weights():
    model, objective, _ = create_regression()
    initial_weight, rising_scores = model.weight.clone(), iter(range(100))
    train_module(model, replace(objective, score=lambda: next(rising_scores)), CONFIG)
    assert torch.equal(model.weight, initial_weight)


def test_training_recovers_from_nan_weights():
    model, objective, calls = create_regression()

    def compute_loss(rng):
        if len(calls) == 6:
            model.weight.data[0, 0] = np.nan
        return objective.loss(rng)

    history = train_module(model, replace(objective, loss=compute_loss), CONFIG)
    assert history.best < history.untrained / 20


def test_time_limit_stops_training():
    history = train_module(*create_regression()[:2], TrainingConfig(steps=10**9, minutes=0.002))
    assert 0 < history.steps < 10**9


def test_progress_bar_shows_untrained_score(capsys):
    history = train_module(*create_regression()[:2], replace(CONFIG, progress=True))
    captured = capsys.readouterr()
    assert f"untrained {history.untrained:.1f}" in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    ("change", "message"), [({"layers": 4}, "layers 3, not 4"), ({}, "matrix")]
)
def test_resuming_with_other_settings_raises(matrix, tmp_path, change, message):
    options = {"layers": 3, "steps": 5, "checkpoint": tmp_path / "run.checkpoint"}
    sf.fit(matrix, **options)
    with pytest.raises(sf.InputError, match=message):
        sf.fit(matrix if change else matrix[::-1], **options | change)


@pytest.mark.parametrize("method", [None, "hybrid-lista-ss"])
def test_same_seed_gives_identical_file(matrix, tmp_path, method):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        sf.fit(matrix, method=method, layers=2, steps=10, seed=seed).save(tmp_path / name)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("method", [None, "lista"])
def test_excessive_learning_rate_still_gives_accurate_solver(matrix, rng, method):
    x = draw_sparse_signals(rng, 50, 80, 4)
    solver = sf.fit(matrix, method=method, layers=6, steps=30, learning_rate=10)
    assert compute_nmse_db(solver.solve(x @ matrix.T).x, x) < -8


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failed_save_preserves_existing_file(solver, tmp_path, monkeypatch, failure):
    def raise_failure(descriptor):
        raise failure

    (tmp_path / "m.sfold").write_text("earlier")
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        solver.save(tmp_path / "m.sfold")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("m.sfold", "earlier")]


@pytest.mark.parametrize(("image_index", "message"), [(0, "images"), (1, "guides")])
def test_resuming_after_one_pixel_changed_raises(tmp_path, image_index, message):
    pairs = [draw_guided_scene(seed) for seed in range(5)]
    options = {"layers": 1, "width": 4, "steps": 2, "checkpoint": tmp_path / "run.checkpoint"}
    sf.imaging.train(pairs, "denoise", **options)
    pairs[3][image_index][0, 0] += 1
    with pytest.raises(sf.InputError, match=f"made with {message}"):
        sf.imaging.train(pairs, "denoise", **options)


def test_network_too_large_to_trace_raises_before_training():
    with pytest.raises(sf.InputError, match="bytes of weights"):
        sf.fit(np.ones((10, 6000)), method="lista")
    with pytest.raises(sf.InputError, match="bytes of weights"):
        sf.imaging.train([draw_guided_scene(0)], layers=200, width=512)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_muon_matches_pytorch_muon(rng, shape):
    weight, reference_weight = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([weight], 0.1),
        torch.optim.Muon([reference_weight], 0.1, weight_decay=0, momentum=0.9),
    )
    for _ in range(3):
        weight.grad = reference_weight.grad = torch.tensor(rng.standard_normal(shape, np.float32))
        for optimizer in optimizers:
            optimizer.step()
    assert (
        compute_nmse_db(weight.detach().numpy(), reference_weight.detach().numpy()) < -25
    )  # the reference computes in bfloat16

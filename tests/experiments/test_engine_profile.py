"""Fitting a profile to the engine."""

from experiments.accuracy import engine_profile
from simulator.cost.profile import Profile
from tests.engines.support import deploy


def test_a_profile_opens_though_attention_took_no_time_that_could_be_measured(
    tmp_path, tiny, monkeypatch
):
    def faster_with_more_context(deployment, most, seconds, advance):
        steps = engine_profile._RandomSteps(deployment, most)
        drawn = [steps.draw()[0] for _ in range(100)]
        shapes = [shape for shape in drawn if not shape.chunks]
        return shapes, [1e-3 / (1 + shape.decode_context) for shape in shapes]

    monkeypatch.setattr(engine_profile, "_time_steps", faster_with_more_context)
    with deploy(tiny()[1]) as deployment:
        profile = engine_profile.profile_engine(deployment, "tiny", 1, lambda seconds: None)
    profile.save(tmp_path / "profile.json")
    assert Profile.load(str(tmp_path / "profile.json")).curves["decode_value"].y == [0]

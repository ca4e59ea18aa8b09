"""The counts and the worker behind `make compile-report` and `make benchmark-gpu`."""

import io
import json

import numpy as np
import pytest

import jaxrl
from benchmarks import compile_report, floors, gpu, gpu_worker, hlo_counts, jaxrl_setup
from benchmarks.workloads import WORKLOADS, Workload
from jaxrl.config.loader import build_config
from jaxrl.models.presets import MODEL_PRESETS
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.registry import FAMILIES
from tests.support.abstract_plan import build_plan

HLO = """HloModule example

%slice_layer (stack: bf16[4,100], index: s32[]) -> f32[1,100] {
  %stack = bf16[4,100]{1,0} parameter(0)
  %index = s32[] parameter(1)
  %layer = bf16[1,100]{1,0} dynamic-slice(%stack, %index, %index), dynamic_slice_sizes={1,100}
  ROOT %upcast = f32[1,100]{1,0} convert(%layer)
}

%layer_body (state: (bf16[4,100], s32[])) -> (bf16[4,100], s32[]) {
  %state = (bf16[4,100]{1,0}, s32[]) parameter(0)
  %weights = bf16[4,100]{1,0} get-tuple-element(%state), index=0
  %step = s32[] get-tuple-element(%state), index=1
  %sliced = f32[1,100]{1,0} fusion(%weights, %step), kind=kLoop, calls=%slice_layer
  %dot = (f32[8]{0}, bf16[4,100]{1,0}) custom-call(%weights), MOSAIC_IN_PLACE
  ROOT %next = (bf16[4,100]{1,0}, s32[]) tuple(%weights, %step)
}

ENTRY %main (input: (bf16[4,100], s32[])) -> (bf16[4,100], s32[]) {
  %input = (bf16[4,100]{1,0}, s32[]) parameter(0)
  %static = (bf16[4,100]{1,0}, s32[]) while(%input), body=%layer_body, TRIP_COUNT
  ROOT %dynamic = (bf16[4,100]{1,0}, s32[]) while(%static), body=%layer_body
}
""".replace("TRIP_COUNT", 'backend_config={"known_trip_count":{"n":"4"}}')
HLO = HLO.replace(
    "MOSAIC_IN_PLACE",
    'custom_call_target="mosaic_gpu_v2", output_to_operand_aliasing={{1}: (0, {})}',
)


def test_analyze_module_multiplies_known_loops_and_counts_a_sync_for_others():
    fusion_bytes = 200 + 4 + 400
    expected = hlo_counts.Counts(5 * 2 + 1, 1, 5 * (fusion_bytes + 32), 5 * fusion_bytes)
    assert hlo_counts.analyze_module(HLO).counts == expected


def test_count_weight_gather_bytes_separates_gathers_that_span_a_matmul():
    hlo = """ENTRY %main (w: bf16[2,4]) -> bf16[2,8] {
  %early = (bf16[2,4], bf16[2,8]) all-gather-start(%w), dimensions={1}
  %product = f32[2,2] custom-call(%w, %w), custom_call_target="__cublas$gemm"
  %overlapped = bf16[2,8] all-gather-done(%early)
  %late = (bf16[2,4], bf16[2,16]) all-gather-start(%w), dimensions={1}
  %activation = bf16[2,2,4] all-gather(%w), dimensions={0}
  ROOT %exposed = bf16[2,16] all-gather-done(%late)
}
"""
    assert hlo_counts.count_weight_gather_bytes(hlo) == (32, 32 + 64)


def test_list_regressions_reports_only_counts_that_rose():
    baseline = {"decode": {"launches": 10, "host_syncs": 1, "bytes": 500}}
    actual = {"decode": {"launches": 9, "host_syncs": 2, "bytes": 500}}
    assert compile_report.list_regressions(actual, baseline) == [
        "decode host_syncs rose from 1 to 2"
    ]


def test_compile_baseline_covers_every_family_and_lora():
    workloads = [WORKLOADS[name] for name in json.loads(compile_report.BASELINE_PATH.read_text())]
    assert {MODEL_PRESETS[each.preset]["model_type"] for each in workloads} == {*FAMILIES}
    assert any(workload.lora_rank for workload in workloads)


def test_count_step_work_matches_a_closed_form_for_qwen3_0_6b():
    plan = build_plan(build_config(), PretrainedModel.from_preset("Qwen/Qwen3-0.6B"), 11)
    episodes = [jaxrl.Episode.from_prompt(np.zeros(11, int), row=0, sample=i) for i in range(2)]
    for episode in episodes:
        episode.extend(np.zeros(3, int), np.zeros(3, np.float32))
    layer_weights, head_weights = 28 * 1024 * (6144 + 3 * 3072), 151936 * 1024
    matmul_flops = 2 * (16 * layer_weights + 6 * head_weights)
    attended_key_count, read_key_count = 55 + 2 * (11 + 12 + 13), 3 * 10 + 2 * (1 + 2 + 3)
    work = floors.count_step_work(plan, episodes)
    assert work.update_flops == pytest.approx(
        3 * (matmul_flops + attended_key_count * 4 * 28 * 2048)
    )
    assert work.decode_bytes == 2 * (3 * (layer_weights + head_weights) + read_key_count * 57344)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "expected_cell"),
    [
        (Workload(1, 2, 4, preset="narrow"), "0 of 16"),
        (Workload(2, 1, 4, preset="narrow", request_lengths=((9, 4), (30, 2))), "not checked"),
    ],
)
def test_gpu_worker_reports_a_table_row_on_cpu(workload, expected_cell, monkeypatch, capsys):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    preset = MODEL_PRESETS["Qwen/Qwen3-0.6B"] | sizes | {"vocab_size": 10240}
    settings = {"mesh.fsdp": 1, "reward.workers": 0}
    monkeypatch.setitem(MODEL_PRESETS, "narrow", preset)
    monkeypatch.setitem(WORKLOADS, "narrow", workload)
    monkeypatch.setattr(jaxrl_setup, "build_config", lambda *each: build_config(*each, settings))
    monkeypatch.setattr("sys.stdin", io.StringIO("\n"))
    gpu_worker.main("narrow", "model")
    gpu_worker.main("narrow", "model", capsys.readouterr().out.split()[-1], "2")
    status, report = capsys.readouterr().out.splitlines()
    result = json.loads(report)
    assert status == "compiled"
    assert result["rollout/tokens"] == sum(map(workload.get_token_limit, range(2)))
    assert gpu.format_jaxrl_cells(result, floors.DeviceRates(1e9, 1e9))[-1] == expected_cell

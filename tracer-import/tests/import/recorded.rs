//! Imports of what real profilers wrote.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::checks::{assert_near, number, sorted, text};
use crate::exports::assert_survives_export;
use crate::imported::{import, import_bytes};
use crate::samples::{self, H100_TORCH, fixture};

#[test]
fn real_files_have_their_plain_counts() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    for (name, expected) in samples::expected(&real) {
        let (plain, trace) = (&expected["plain"], import(real.join(&name)));
        let total_ns: f64 = text(&plain["kernel_duration_sum_ns"]).parse().unwrap();
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        let (all, launched) = (
            count(&plain["kernels"]),
            count(&plain["kernels_with_launch"]),
        );
        assert_eq!(
            trace.row("SELECT count(*), count(call_id), coalesce(sum(dur_ns), 0) FROM kernels"),
            json!([all, launched, total_ns.round_ties_even() as u64]),
            "{name}"
        );
        assert_eq!(
            count(&trace.losses()["kernel without call"]),
            all - launched,
            "{name}"
        );
        assert_eq!(
            trace.count("steps WHERE phase IS NULL"),
            count(&plain["profiler_step_events_cpu"]),
            "{name}"
        );
    }
}

#[test]
fn ascend_work_belongs_to_the_operator_that_enqueued_it() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    let trace = import(real.join("ascend-level1-rank0.json.gz"));
    for (kernel, op) in [("aclnnInplaceRelu", "aten::relu_"), ("aclnnMm", "aten::mm")] {
        let owners = "SELECT DISTINCT o.name FROM kernels k JOIN ops o ON o.id = k.op_id";
        assert_eq!(
            trace.value(&format!("{owners} WHERE k.name LIKE '{kernel}%'")),
            op
        );
    }
    let collectives =
        trace.row("SELECT count(*), max(bytes) FROM copies WHERE origin = 'collective'");
    assert_eq!(collectives, json!([4, 37_752_832 * 4]));
}

#[test]
fn an_h100s_kernels_have_the_ops_that_torch_profiler_gives_them() {
    let events = samples::events(&fixture(H100_TORCH));
    let id = |event: &Value| event["args"]["External id"].as_i64();
    let spans = events
        .iter()
        .filter(|it| it["cat"] == "cpu_op" || it["cat"] == "user_annotation");
    let owners: HashMap<_, _> = spans.map(|it| (id(it), &it["name"])).collect();
    let kernels = events.iter().filter(|it| it["cat"] == "kernel");
    let expected = sorted(
        kernels
            .map(|it| json!([owners[&id(it)], it["name"]]))
            .collect(),
    );
    let found = import(fixture(H100_TORCH))
        .rows("SELECT o.name, k.name FROM kernels k LEFT JOIN ops o ON o.id = k.op_id");
    assert!(!expected.is_empty());
    assert_eq!(sorted(found), expected);
}

#[test]
fn an_h100_profile_agrees_with_key_averages() {
    let (trace, averages) = (import(fixture(H100_TORCH)), samples::h100_key_averages());
    for name in ["aten::mm", "aten::convolution_backward", "aten::copy_"] {
        let found = trace.row(&format!(
            "SELECT count(*), sum(dur_ns) FROM ops WHERE name = '{name}'"
        ));
        assert_eq!(found[0], averages[name]["count"]);
        assert_near(&found[1], 1000.0 * number(&averages[name]["cpu"]), 1.0);
    }
    let flops = trace.pairs("SELECT name, sum(flops) FROM ops GROUP BY 1");
    assert_eq!(
        number(&flops["aten::mm"]),
        number(&averages["aten::mm"]["flops"])
    );
    assert_eq!(
        flops["aten::convolution"],
        3 * 2 * (64 * 16 * 30 * 30) * (3 * 3 * 3)
    );
    assert_eq!(flops.get("aten::_convolution"), Some(&Value::Null));
}

#[test]
fn an_h100_profile_has_its_steps_device_and_memory() {
    let trace = import(fixture(H100_TORCH));
    assert_eq!(
        trace.table("SELECT step, source FROM steps ORDER BY 1"),
        json!([[1, "profiler"], [2, "profiler"], [3, "profiler"]])
    );
    assert_eq!(
        trace.row("SELECT name, multiprocessors, compute_capability FROM devices"),
        json!(["NVIDIA H100 80GB HBM3", 132, "9.0"])
    );
    let allocations = samples::unzip(&fixture(H100_TORCH))
        .matches("\"[memory]\"")
        .count();
    assert_eq!(trace.count("memory"), allocations);
    assert_eq!(trace.losses(), json!({}));
    assert_survives_export(&trace);
}

#[test]
fn without_marks_the_optimizer_ends_each_step() {
    let trace =
        import_bytes(samples::unzip(&fixture(H100_TORCH)).replace("ProfilerStep#", "round "));
    let ends = trace
        .rows("SELECT start_ns + dur_ns FROM ops WHERE name LIKE 'Optimizer.step%' ORDER BY 1");
    assert_eq!(
        trace.rows("SELECT step, start_ns, start_ns + dur_ns, source FROM steps ORDER BY 1"),
        [0, 1].map(|step| json!([step, ends[step][0], ends[step + 1][0], "optimizer"]))
    );
    assert_survives_export(&trace);
}

#[test]
fn a_jax_profile_has_steps_geometry_and_copies() {
    let trace = import(fixture("h100-jax.json.gz"));
    assert_eq!(
        trace.row("SELECT tool, level FROM processes"),
        json!(["xla", "full"])
    );
    let launches = trace.pairs("SELECT step, count(call_id) FROM kernels GROUP BY 1");
    assert_eq!(launches, json!({"0": 3, "1": 3, "2": 3}));
    assert_eq!(
        trace.row(
            "SELECT name, start_ns, dur_ns, device, stream, grid_x, block_x, registers, shared_memory
             FROM kernels ORDER BY start_ns LIMIT 1"
        ),
        json!(["gemm_fusion_dot_1", 80_042_968, 4544, 0, 14, 256, 128, 86, 16384])
    );
    let copies = trace.rows("SELECT kind, bytes, pageable FROM copies");
    assert_eq!(copies, vec![json!(["HtoD", 524_288, false]); 3]);
}

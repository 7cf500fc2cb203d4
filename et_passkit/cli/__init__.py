"""The ``et-passkit`` command. Commands import what they need, so that listings need no torch."""

import gc
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from et_passkit import PasskitError, __version__
from et_passkit.contracts.errors import describe
from et_passkit.contracts.spec import INT8, canonical

app = typer.Typer(
    help="Run vendors' graph passes on ExecuTorch models, verified.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TARGET = "A name such as xnnpack, or name:chip. 'et-passkit plugins' lists them."
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show toolchain output and tracebacks.")
]
Enable = Annotated[
    list[str] | None, typer.Option(metavar="PASS", help="Also run a pass. Repeat, or use commas.")
]
Disable = Annotated[
    list[str] | None, typer.Option(metavar="PASS", help="Leave a pass out. Repeat, or use commas.")
]
TargetOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-O",
        metavar="NAME=VALUE",
        help="A setting of the board, as 'et-passkit options' lists them. Repeat for more.",
    ),
]


def _part(purpose: str) -> Any:
    return typer.Option(metavar="NAME", help=f"{purpose}, as 'et-passkit parts' lists it.")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"et-passkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


@app.command()
def plugins(as_json: Json = False) -> None:
    """List the installed plugins, their targets and their toolchains."""
    from et_passkit.cli import listings

    listings.plugins(as_json)


@app.command()
def plan(
    target: Annotated[str, typer.Argument(help=_TARGET)],
    enable: Enable = None,
    disable: Disable = None,
    option: TargetOptions = None,
    as_json: Json = False,
) -> None:
    """Show a target's passes in order, and why each stands where it does."""
    from et_passkit.cli import listings

    listings.plan(target, _names(enable), _names(disable), _settings("--option", option), as_json)


@app.command()
def presets(target: Annotated[str, typer.Argument(help=_TARGET)], as_json: Json = False) -> None:
    """List the ways in which a target can be quantized."""
    from et_passkit.cli import listings

    listings.presets(target, as_json)


@app.command()
def parts(target: Annotated[str, typer.Argument(help=_TARGET)], as_json: Json = False) -> None:
    """List a target's presets, simulators, cost models, readers, metrics and loaders."""
    from et_passkit.cli import listings

    listings.parts(target, as_json)


@app.command()
def options(target: Annotated[str, typer.Argument(help=_TARGET)], as_json: Json = False) -> None:
    """List the settings that a target's board and compiler have."""
    from et_passkit.cli import listings

    listings.options(target, as_json)


@app.command()
def lower(
    model: Annotated[
        str,
        typer.Argument(
            help="A .pt2 from torch.export.save; or module:function or file.py:function, "
            "which returns (model, example_inputs) and is trusted like code; or hf:NAME or "
            "timm:NAME, by a name on Hugging Face or a folder."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help=f"{_TARGET} A second takes what the first leaves."),
    ] = None,
    option: TargetOptions = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="TOKENS", min=2, help="For hf:, the cache's size, or an encoder's input."
        ),
    ] = None,
    model_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A setting of the model's loader."),
    ] = None,
    plan_file: Annotated[
        Path | None,
        typer.Option("--plan", help="Take the target and every choice from a saved plan."),
    ] = None,
    save_plan: Annotated[
        Path | None, typer.Option(help="Write the target and every choice as TOML.")
    ] = None,
    header: Annotated[
        Path | None, typer.Option(help="Write a C header with buffers, memory and kernels.")
    ] = None,
    firmware: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write C sources with an API, a CMakeLists.txt and a test."
        ),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(help="Write a .bpte, which holds the example and its result.")
    ] = None,
    etrecord: Annotated[Path | None, typer.Option(help="Write an ETRecord.")] = None,
    quantized_io: Annotated[
        bool, typer.Option("--quantized-io", help="Take and give integers, not floats.")
    ] = False,
    camera: Annotated[
        bool,
        typer.Option(
            "--camera", help="Take the image as bytes, and apply --mean and --std inside."
        ),
    ] = False,
    feedback: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=OUTPUT", help="State that is fed back, by positions from 0."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write a report: JSON if the name ends in .json, else HTML.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize with the vendor's quantizer.")
    ] = False,
    quantizer: Annotated[
        str | None,
        typer.Option(
            metavar="PRESET",
            help="One that 'et-passkit presets' lists, or auto for the fastest mix that reaches "
            "--min-sqnr or --limit.",
        ),
    ] = None,
    override: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE=PRESET",
            help="Another preset, or float, for a module's name or type. Repeat, or use commas.",
        ),
    ] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[METHOD=]PATH",
            help="Real inputs: photographs, recordings, text, or a .npy, .npz or .pt. Without "
            "--quantizer, implies --int8.",
        ),
    ] = None,
    validation: Annotated[
        list[str] | None,
        typer.Option(metavar="[METHOD=]PATH", help="Other real inputs, to measure accuracy on."),
    ] = None,
    no_validation: Annotated[
        bool, typer.Option("--no-validation", help="Write the result without running it.")
    ] = False,
    mean: Annotated[
        str, typer.Option(metavar="R,G,B", help="Subtract this from pixels of 0 to 1.")
    ] = "",
    std: Annotated[str, typer.Option(metavar="R,G,B", help="Then divide them by this.")] = "",
    reader: Annotated[str | None, _part("The reader for the data")] = None,
    reader_option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A setting of that reader.")
    ] = None,
    metric: Annotated[list[str] | None, _part("Also report this metric")] = None,
    simulator: Annotated[str | None, _part("Run the result on this simulator")] = None,
    cost_model: Annotated[str | None, _part("Estimate with this cost model")] = None,
    min_sqnr: Annotated[
        float | None,
        typer.Option(metavar="DB", help="Fail, and write no .pte, if an output is below this."),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=LIMIT",
            help="Likewise for a metric: top1=70%, or as a loss, top1=float-2%. Repeat for more.",
        ),
    ] = None,
    enable: Enable = None,
    disable: Disable = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Measure the optional rewrites, and keep the best.")
    ] = False,
    sram_limit: Annotated[
        float | None,
        typer.Option(metavar="KIB", min=0, help="The most SRAM to use. Implies --tune."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also lower with no passes, and compare.")
    ] = False,
    verify: Annotated[bool, typer.Option(help="Run the model before and after each pass.")] = True,
    audit: Annotated[
        bool, typer.Option("--audit", help="Also verify the backend's own passes.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Undo a failing pass with a warning, and go on.")
    ] = False,
    reproducers: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where a failing pass or backend leaves a reproducer."),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte through the target's passes."""
    from et_passkit.cli.lower import Command
    from et_passkit.cli.outputs import Outputs
    from et_passkit.lowering.request import Request

    scaling = {name: _numbers(name, text) for name, text in (("mean", mean), ("std", std)) if text}
    Command(
        model=model,
        model_options=_settings("--model-option", model_option, "size=160")
        | ({"context": context} if context else {}),
        targets=_names(target),
        plan_file=plan_file,
        outputs=Outputs(output, report, header, save_plan, bundle, etrecord, firmware),
        request=Request(
            quantizer=_quantizer(quantizer, int8, bool(calibration) and plan_file is None),
            overrides=dict(map(_override, _names(override))),
            min_sqnr_db=min_sqnr,
            limits=_settings("--limit", limit, "top1=70%"),
            metrics=_names(metric),
            simulator=simulator,
            cost_model=cost_model,
            estimates=True,
            quantized_io=quantized_io or None,
            camera=camera or None,
            generate_etrecord=bool(etrecord),
        ),
        data={"calibration": calibration or [], "validation": validation or []},
        validates=not no_validation,
        feedback=dict(map(_feedback, _names(feedback))) or None,
        reader=reader,
        reader_options=_settings("--reader-option", reader_option) | scaling,
        tune=tune or sram_limit is not None,
        sram_limit=sram_limit,
        compare=compare,
        choices={
            "enable": _names(enable),
            "disable": _names(disable),
            "target_options": _settings("--option", option),
        },
        settings={
            "verify": verify,
            "audit": audit,
            "on_failure": "rollback" if rollback else "raise",
            "reproducers": reproducers,
        },
    ).run(verbose)


@app.command()
def generate(
    program: Annotated[Path, typer.Argument(help="A .pte of a decoder or of whisper.")],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="The model's name on Hugging Face, or its folder.")
    ],
    prompt: Annotated[
        str | None, typer.Option(help="The text to answer, or to go on with.")
    ] = None,
    recording: Annotated[Path | None, typer.Option(help="For whisper, a WAV or FLAC file.")] = None,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Its language, as in en. By default detected."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Stop after so many.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="For a temperature above 0.")] = 0,
) -> None:
    """Stream text from a program on the ExecuTorch runtime, and print its tokens a second."""
    from et_passkit.cli.generate import Command

    given = prompt, recording, language, raw, max_tokens, temperature, seed
    Command(program, tokenizer, *given).run()


@app.command()
def replay(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A reproducer. It is trusted like code.")
    ],
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Write the fewest failing nodes to DIR-shrunk.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Run a failed pass or backend again. Exits with 1 while it still fails."""
    from et_passkit.cli import diagnosis

    diagnosis.replay(folder, shrink, verbose)


@app.command()
def new_plugin(
    name: Annotated[str, typer.Argument(help="The vendor, which is also the target.")],
    backend: Annotated[
        bool, typer.Option("--backend", help="Also a target, a preset and a simulator.")
    ] = False,
) -> None:
    """Write et-passkit-NAME/, a working distribution with one pass and its tests."""
    from et_passkit.cli import scaffold

    scaffold.new_plugin(name, Path(), backend)


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="An installed plugin, or name:chip.")],
    graphs: Annotated[int, typer.Option(min=0, help="How many random graphs to try.")] = 25,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the conformance suite on an installed plugin."""
    from et_passkit.cli import diagnosis

    diagnosis.check(name, graphs, as_json, verbose)


def _names(given: list[str] | None) -> list[str]:
    return [name for text in given or () for name in text.split(",") if name.strip()]


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return list(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError as error:
        raise PasskitError(f"--{flag} {text} is not numbers, as in 0.485,0.456,0.406.") from error


def _settings(flag: str, given: list[str] | None, usual: str = "sram_kib=512") -> dict[str, str]:
    pairs = [text.partition("=") for text in given or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise PasskitError(f"{flag} {name} is not NAME=VALUE, as in {usual}.")
    return {name: setting for name, _, setting in pairs}


def _quantizer(named: str | None, int8: bool, is_calibrated: bool) -> str | None:
    if named is None:
        return INT8 if int8 or is_calibrated else None
    if int8 and canonical(named) != INT8:
        raise PasskitError(f"--int8 and --quantizer {named} disagree. Give one of them.")
    return canonical(named)


def _override(text: str) -> tuple[str, str]:
    module, _, preset = text.rpartition("=")
    if not module.strip():
        raise PasskitError(f"--override {text} is not MODULE=PRESET, as in encoder.head=float.")
    return module, preset


def _feedback(text: str) -> tuple[int, int]:
    taken, _, made = text.partition("=")
    try:
        return int(taken), int(made)
    except ValueError as error:
        raise PasskitError(f"--feedback {text} is not INPUT=OUTPUT, as in 1=1.") from error


def main() -> None:
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects, and keep most.
    try:
        app()
    except Exception as error:
        if not {"-v", "--verbose"}.isdisjoint(sys.argv):
            raise
        sys.exit(f"Error: {_message(error)}")


def _message(error: Exception) -> str:
    if isinstance(error, PasskitError | OSError):
        return str(error)
    return (
        f"{describe(error)}\nRun again with --verbose for the traceback and the toolchain's output."
    )

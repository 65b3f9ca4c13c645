# COMFYUI_DIR=/path/to/ComfyUI runs any target against that checkout instead of the pinned ComfyUI 0.30.
PYTHON_VERSION := $(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
RUN := PYTHONPATH="$(CURDIR)/harness/alias" "$(BIN)/python" -P -m
HOST := $${COMFYUI_DIR:-.build/ComfyUI}
HOST_STAMP := .build/ComfyUI/comfyui-source.txt
# The shell reads these from its environment, so that spaces and quotes in them stay text.
MODEL_OPTIONS := --checkpoint="$$CHECKPOINT" --tokens="$$TOKENS" --text="$$TEXT" --steps="$$STEPS" \
	--panel-size="$$PANEL_SIZE" --cfg="$$CFG" --scheduler="$$SCHEDULER"
# Make would otherwise expand a $ in them.
$(foreach name,CHECKPOINT TOKENS TEXT TARGET MASK REFERENCE PICTURES,$(eval override export $(name) := $$(value $(name))))

.PHONY: venv setup browser demo test lint test-full-size evaluate bench verify miniature

demo: setup
	@$(RUN) easel.harness.demo $(MODEL_OPTIONS) --target="$$TARGET" --mask="$$MASK" --reference="$$REFERENCE"

# The test models are small, so two processes of one thread beat one of two.
# glibc is told to keep freed memory, which it would otherwise get from the kernel again for every large tensor.
test: lint browser
	OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1000000000 "$(BIN)/pytest" -n 2 --dist loadgroup

# mypy takes a package's name from its folder, and the checkout may be called anything.
lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p .build/typed && ln -sfn ../.. .build/typed/easel
	cd .build/typed && "$(BIN)/mypy" -n 2 --config-file easel/pyproject.toml easel

# The system's Chromium if there is one or root can install it, and otherwise Playwright's own.
browser: setup
	@test -n "$$CHROMIUM" || command -v chromium > /dev/null \
		|| { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qqy --no-install-recommends chromium > /dev/null; } \
		|| "$(BIN)/playwright" install chromium

test-full-size: setup
	"$(BIN)/pytest" -m full_size

evaluate: setup
	@$(RUN) easel.benchmarks.evaluate $(ONLY)

bench: setup
	@$(RUN) easel.benchmarks.bench $(ONLY)

verify: setup
	@$(RUN) easel.benchmarks.verify $(MODEL_OPTIONS) --pictures="$$PICTURES" --lpips="$$LPIPS"

miniature: setup
	$(RUN) easel.harness.miniature.recipe

# Installs again only when a requirement has changed. ComfyUI's templates and help pages are large and not needed.
setup: venv $(if $(COMFYUI_DIR),,$(HOST_STAMP))
	@test -f "$(HOST)/requirements.txt" || { echo "COMFYUI_DIR is not a ComfyUI checkout: $(HOST)"; exit 1; }
	@grep -hvE '^(comfyui-workflow-templates|comfyui-embedded-docs|torchaudio)' "$(HOST)/requirements.txt" > .venv/required.txt
	@cat pyproject.toml .venv/required.txt | cmp -s - .venv/installed.txt || { \
		echo "Installing the requirements into .venv (several GB the first time)..." && \
		rm -f .venv/installed.txt && \
		"$(BIN)/pip" install --quiet --group dev -r .venv/required.txt && \
		"$(BIN)/pip" install --quiet --no-deps --group audio && \
		cat pyproject.toml .venv/required.txt > .venv/installed.txt; }

venv:
	@sh harness/venv.sh $(PYTHON_VERSION)

# The stamp is written last, so a directory that holds another version, or a partial copy, is replaced.
$(HOST_STAMP): harness/comfyui-source.txt | venv
	rm -rf .build/sdist
	"$(BIN)/pip" install --quiet --group installer
	"$(BIN)/python" -P harness/unpack_sdist.py $< .build/sdist
	rm -rf $(@D)
	mv .build/sdist/vendor/ComfyUI $(@D)
	rm -rf .build/sdist
	cp $< $@

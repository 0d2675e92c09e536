# Compares the lines that follow the same text, by what the success model expects after each.
extends: sft.yaml
data: data/branches.jsonl
algorithm: direct_advantage
critic: ../../runs/methods/success_model/final
rollout: {prompts_per_step: 16}
output_dir: ../../runs/methods/direct_advantage

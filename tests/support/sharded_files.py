"""Imitations of what DeepSpeed saves, and of a distributed checkpoint of more ranks than can be run."""

import io
import pickle

import pytest
import torch

import tensorsmith as ts


def refuses(folder, pattern, **options):
    with pytest.raises(ts.TensorsmithError, match=pattern):
        ts.convert(folder, folder.parent / "refused.safetensors", **options)


def shares(tensor, world, unit=1):
    flat = tensor.flatten()
    return torch.cat([flat, flat.new_zeros(-len(flat) % (unit * world))]).chunk(world)


def write_zero(folder, stage, world=3):
    """Gives the tensors that the folder stands for."""
    generator = torch.Generator().manual_seed(stage)
    groups = [
        {name: torch.randn(shape, generator=generator) for name, shape in group.items()}
        for group in ({"b": (7, 3), "a": (2,)}, {"scalar": (), "c": (4, 2)})
    ]
    masters, frozen = groups[0] | groups[1], torch.randn(5, 2, generator=generator).bfloat16()
    buffers = {"mean": torch.tensor([0.5, 2]).bfloat16(), "count": torch.tensor(9)}
    module = {name: tensor.bfloat16() for name, tensor in (masters | {"frozen": frozen}).items()}
    module["tied"] = module["b"]
    step = folder / "global_step4"
    step.mkdir(parents=True)
    (folder / "latest").write_text(step.name)
    for rank in range(world):
        model = {
            "module": ({name: torch.empty(0) for name in module} if stage == 3 else module) | buffers,
            "buffer_names": list(buffers),
            "param_shapes": [{name: tensor.shape for name, tensor in group.items()} for group in groups],
            "frozen_param_shapes": None if stage == 1 else {"frozen": frozen.shape},
            "frozen_param_fragments": [None, {"frozen": frozen}, {"frozen": shares(frozen, world)[rank]}][stage - 1],
            "shared_params": {"tied": "b"} if rank == 0 else {},
        }
        if stage == 3:
            flat = [torch.cat([shares(tensor, world)[rank] for tensor in group.values()]) for group in groups]
            state = {"partition_count": world, "fp32_flat_groups": flat}
        else:
            flat = [shares(torch.cat([each.flatten() for each in group.values()]), world, 2)[rank] for group in groups]
            state = {"partition_count": [world] * 2, "single_partition_of_fp32_groups": flat}
        optimizer = {"optimizer_state_dict": state | {"zero_stage": stage}}
        torch.save(optimizer, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if stage == 3 or rank == 0:
            torch.save(model, step / f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt")
    return masters | buffers | {"tied": masters["b"], "frozen": frozen.float(), "mean": buffers["mean"].float()}


def write_dcp(folder, state, world):
    """As FileSystemWriter saves tensors that are cut along their first axis, whose length `world` must divide."""
    from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner

    def sent(value):
        """Ranks pickle what they send to the coordinator, which decides what objects the index shares."""
        return pickle.loads(pickle.dumps(value))

    def write_item(name, tensor, rank):
        piece = tensor[: len(tensor) // world]
        corner = torch.Size([rank * len(piece), *[0] * (tensor.ndim - 1)])
        box, properties = metadata.ChunkStorageMetadata(corner, piece.shape), metadata.TensorProperties(tensor.dtype)
        described = planner.TensorWriteData(box, properties, tensor.shape)
        return planner.WriteItem(
            metadata.MetadataIndex(name, corner), planner.WriteItemType.SHARD, tensor_data=described
        )

    def write_rank(rank, plan):
        results, file_name = [], f"__{rank}_0.distcp"
        with (folder / file_name).open("wb") as file:
            for item in plan.items:
                piece = state[item.index.fqn].narrow(0, item.index.offset[0], item.tensor_data.chunk.sizes[0])
                torch.save(piece.clone(), saved := io.BytesIO())
                place = filesystem._StorageInfo(file_name, file.tell(), saved.tell())
                results.append(filesystem.WriteResult(item.index, file.write(saved.getvalue()), place))
        return results

    folder.mkdir()
    plans = [sent(planner.SavePlan([write_item(*named, rank) for named in state.items()])) for rank in range(world)]
    plans, index = default_planner.create_default_global_save_plan(plans)
    results = [sent(write_rank(rank, plan)) for rank, plan in enumerate(plans)]
    filesystem.FileSystemWriter(folder).finish(index, results)
    return folder

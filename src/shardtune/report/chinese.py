"""The Chinese of the messages that the web form and the report show. `translation.py` explains the marks.

A test checks that each English text is still in the source.
"""

OF_PYDANTIC = {
    "Invalid isoformat string: {}": "应为日期，如 2026-01-31",
    "should be greater than or equal to {}": "应不小于 {}",
    "should be less than or equal to {}": "应不大于 {}",
    "should be greater than {}": "应大于 {}",
    "should be less than {}": "应小于 {}",
    "should be a valid integer{}": "应为整数",
    "should be a valid number{}": "应为数字",
    "should be a valid boolean{}": "应为 true 或 false",
    "should be a finite number": "应为有限的数字",
    "should be '{}' or '{}'": "应为 '{}' 或 '{}'",
    "should be 4 or 8": "应为 4 或 8",
}
OF_THE_SYSTEM = {
    "No such file or directory": "文件或文件夹不存在",
    "Permission denied": "没有权限",
    "Is a directory": "这是一个文件夹",
    "Not a directory": "这不是文件夹",
    "No space left on device": "磁盘空间不足",
}
_OF_VALUES = {
    "--{} '{}': {+}.": "--{} '{}'：{}。",
    '--{} "{}": {+}.': '--{} "{}"：{}。',
    "--{} is required. {}": "--{} 为必填项。",
    "--{} holds a NUL character.": "--{} 含有 NUL 字符。",
    "--dataset: {+}": "--dataset：{}",
    "--eval_dataset: {+}": "--eval_dataset：{}",
    "there is no file {}": "找不到文件 {}",
    "--{}: there is no folder {}.": "--{}：找不到文件夹 {}。",
    "--columns: {} is not one of {}.{+}": "--columns：{} 不是 {} 之一。{}",
    "should be auto, default, a Jinja file, or {}": "应为 auto、default、Jinja 文件或该模型系列的模板名称",
    "should be a whole number of steps, or a fraction of the run below 1": "应为整数步数，或小于 1 的比例",
    "Did you mean {}?": "是否想写 {}？",
    "should be a whole number from 1, or a fraction from 0.0 to 1.0": "应为从 1 起的整数，或 0.0 到 1.0 的小数",
    "{+}, or auto": "{}，或 auto",
    "should be a learning rate, or several separated by commas": "应为一个学习率，或用逗号分隔的多个学习率",
    "should be a positive learning rate, or one for each parameter group{}": "应为正的学习率，或为每个参数组各给一个",
    "should be a fraction below 1 or a whole number of rows": "应为小于 1 的比例，或整数条数",
    "should be one of Python's text encodings, such as {}": "应为 Python 支持的文本编码，如 utf-8、cp1252 或 gb18030",
    "should be name=value pairs, separated by commas": "应为用逗号分隔的 名称=值",
    "should be a Python file that exists and a function in it, such as {}": "应为已有的 Python 文件及其中的函数，如 {}",
    "should be true, false, gaussian, {}": "应为 true、false、gaussian、pissa、pissa_niter_N、olora 或 loftq",
    "should be minutes, hours:minutes:seconds or days-hours": "应为分钟数、时:分:秒 或 天-时",
    "not a regular expression: {}": "不是正则表达式：{}",
    "{} is given twice": "{} 出现了两次",
    "{} is set by --{}": "{} 应通过 {} 设置",
}
_OF_COMBINATIONS = {
    "{} has no effect without {+}.": "缺少 {1} 时，{0} 不起作用。",
    "a start: give swa_epoch_start or swa_start": "起点（swa_epoch_start 或 swa_start）",
    "swa_start: swa_epoch_start takes a snapshot in every epoch": "swa_start（swa_epoch_start 每轮只取一次快照）",
    "{} and {} are two ways to set one thing. Give only one.": "{} 和 {} 设置的是同一项，请只填一个。",
    "The recipe {} cannot honour {}.": "任务 {} 不支持 {}。",
    "{} needs an evaluation. Give eval_dataset or val_size.": "{} 需要评估数据。请填写 eval_dataset 或 val_size。",
    "eval_steps has nothing to evaluate. Give eval_dataset or val_size.": (
        "eval_steps 没有可评估的数据。请填写 eval_dataset 或 val_size。"
    ),
    "The {} schedule watches the evaluation loss. Give eval_dataset or val_size.": (
        "{} 调度依据评估损失。请填写 eval_dataset 或 val_size。"
    ),
    "The constant schedule has no warmup. Use {}.": "constant 调度没有预热。请使用 {}。",
    "The {} schedule has no warmup.": "{} 调度没有预热。",
    "The {} schedule takes no lr_scheduler_kwargs.": "{} 调度不接受 lr_scheduler_kwargs。",
    "greater_is_better true would choose the highest loss. Give metric_for_best_model too.": (
        "greater_is_better 为 true 会选中损失最高的权重。请同时填写 metric_for_best_model。"
    ),
    "train_on_prompt trains every token and mask_history only the last turn. Give only one.": (
        "train_on_prompt 训练所有 token，mask_history 只训练最后一轮。请只选一个。"
    ),
    "train_per_turn trains every answer, so it excludes train_on_prompt and mask_history.": (
        "train_per_turn 训练每一轮回答，不能与 train_on_prompt 或 mask_history 同用。"
    ),
    "A stream's size is not known, so with streaming val_size is a number of rows.": (
        "数据流的大小未知，因此 streaming 时 val_size 须为条数。"
    ),
    "A stream's size is not known, so streaming counts in steps: max_steps, and swa_start.": (
        "数据流的大小未知，因此 streaming 须按步计数：请使用 max_steps 和 swa_start。"
    ),
    "fetch_images downloads all images before training, so it cannot go with streaming.": (
        "fetch_images 在训练前下载全部图片，不能与 streaming 同用。"
    ),
    "freeze_language_model leaves nothing to train. Set freeze_vision_tower or {}": (
        "freeze_language_model 之后已无可训练的部分。请把 freeze_vision_tower 或 freeze_multi_modal_projector "
        "设为 false。"
    ),
    "init_weights loftq corrects quantised layers, and the {} is never quantised. Leave it frozen{}": (
        "init_weights loftq 校正的是量化层，而 {} 不会被量化。请保持其冻结，或去掉 init_weights。"
    ),
    "{}_lr follows the schedule of learning_rate, which cannot be 0 then.": (
        "{}_lr 跟随 learning_rate 的调度，因此后者不能为 0。"
    ),
    "activation_offload moves what gradient_checkpointing keeps. Turn that on too.": (
        "activation_offload 需要同时开启 gradient_checkpointing。"
    ),
    "torch_compile compiles parts of the fast path, so it cannot go with fast_path false.": (
        "torch_compile 编译的是快速路径，需要开启 fast_path。"
    ),
    "sequence_parallel_size splits packed rows, and fast_path false does not pack them.": (
        "sequence_parallel_size 切分的是打包后的样本，需要开启 fast_path。"
    ),
    "sequence_parallel_size is {}, and the job has {} rank{}. It must divide their number{}": (
        "sequence_parallel_size 为 {}，而作业有 {} 个进程。它须整除进程数：请修改它，或增加进程。"
    ),
    "{}finetuning_type full has no adapter, so it cannot honour {}.": "{}finetuning_type full 没有适配器，不支持 {}。",
    "swa_max_rank limits an adapter's rank, and finetuning_type full has none.": (
        "swa_max_rank 限制适配器的秩，而 finetuning_type full 没有适配器。"
    ),
    "target_parameters needs plain LoRA, without {}": (
        "target_parameters 只支持普通 LoRA，不能使用 use_dora、lora_dropout、pissa、olora 或 loftq。"
    ),
    "Quantised weights cannot be trained: quantization_bit needs finetuning_type lora.": (
        "量化后的权重无法训练：quantization_bit 需要 finetuning_type lora。"
    ),
    "init_weights {} would quantise changed base weights{}": (
        "init_weights {} 会量化改动过的基座权重，适配器将无法加载到原基座上。量化时请使用 init_weights loftq。"
    ),
    "The DeepSpeed config {} is neither a file nor one of {}.": "DeepSpeed 配置 {} 既不是文件，也不是 {} 之一。",
    "warning_seconds is {}, which leaves nothing of the time limit {}.": "warning_seconds 为 {}，已占满时间上限 {}。",
    "Give adapter_name_or_path, such as a run's folder, or model_name_or_path.": (
        "请填写 adapter_name_or_path（如运行结果文件夹）或 model_name_or_path。"
    ),
    "Give either adapter_name_or_path, to merge it, or checkpoints, to average them.{+}": (
        "请填写 adapter_name_or_path（合并）或 checkpoints（平均），二者取其一。{}"
    ),
}
_OF_FILES = {
    "Cannot read {}: {+}.": "无法读取 {}：{}。",
    "Cannot write {}: {+}.": "无法写入 {}：{}。",
    "{}: not valid YAML ({}).": "{}：不是有效的 YAML（{}）。",
    "{} should hold one `option: value` on each line.": "{} 应每行写一个 `参数: 值`。",
    "{}: unknown option{} {}.{+}": "{0}：未知参数 {2}。{3}",
    "{}: the recipe {} cannot honour {}.": "{}：任务 {} 不支持 {}。",
    "{}: a run's file does not describe its cluster. Set {} in the form.": (
        "{}：运行文件不含集群设置。请在表单中设置 {}。"
    ),
    "{} only evaluates (do_train false). Use the Evaluate tab for that.": (
        "{} 只做评估（do_train false）。请使用“评估”页。"
    ),
    "A continued adapter has its own shape, so these are not used: {}.": "继续训练的适配器沿用自身结构，不使用：{}。",
    "These have no effect with the file's other options, and are not used: {}.": (
        "在该文件的设置下不起作用，未使用：{}。"
    ),
    "{} was not saved by this page, and is left as it is. Choose another name.": (
        "{} 不是本页面保存的文件，未作改动。请换一个文件名。"
    ),
    "Name the file first.": "请先填写文件名。",
    "output_dir {} is not empty. Choose another, or give --overwrite_output_dir true.{}": (
        "output_dir {} 不是空文件夹。请另选一个，或勾选 overwrite_output_dir；"
        "继续训练请把 resume_from_checkpoint 设为 auto。"
    ),
    "output_dir {} cannot be written: {} is not a writable folder.": "无法写入 output_dir {}：{} 不是可写的文件夹。",
    "output_dir {} is in use by a run that has not ended.": "output_dir {} 正被一个尚未结束的运行使用。",
    "output_dir is also {}, which the run would destroy. Choose another folder.": (
        "output_dir 同时也是 {}，运行会破坏它。请另选文件夹。"
    ),
    "{} holds {}, which shardtune did not write and will not replace.": (
        "{} 中的 {} 不是 shardtune 写入的，不会被覆盖。"
    ),
    "{} holds predictions that differ in their {}. Choose another {}": (
        "{} 中已有的预测结果在 {} 上与本次不同。请另选 output_dir，或勾选 overwrite_output_dir。"
    ),
    "resume_from_checkpoint is auto or a checkpoint's folder, and there is no folder {}.": (
        "resume_from_checkpoint 应为 auto 或检查点文件夹，但找不到文件夹 {}。"
    ),
    "Cannot load {+}: there is no folder {}.": "无法加载{}：找不到文件夹 {}。",
    "Cannot load {+}: there is no folder {}.{+} If it is a name on the Hub, it is not cached here{}": (
        "无法加载{}：找不到文件夹 {}。{}如果这是 Hub 上的名称，则本机没有缓存，且无法连接 Hub。"
    ),
    "Cannot load {+} from {}: {}": "无法从 {1} 加载{0}：{2}",
    "the result": "运行结果",
    "the model": "模型",
    "the adapter or model": "适配器或模型",
    "the adapter": "适配器",
    "the tokenizer": "分词器",
    "{}: the model has no {}": "{}：模型中没有 {}",
}
_OF_RUNS = {
    "Choose a run first.": "请先选择一个运行。",
    "This run is not running.": "该运行未在进行。",
    "The run in {} is {}.": "{} 中的运行无法继续，其状态为 {}。",
    "This run is still starting on {}. Stop it once it has begun.": "该运行仍在 {} 上启动。请待其开始后再停止。",
    "There is no sbatch here. Set launcher to local, or start the web form on a login node.": (
        "本机没有 sbatch。请把 launcher 设为 local，或在登录节点上启动本页面。"
    ),
    "sbatch did not accept the job.": "sbatch 拒绝了该作业。",
    "Nothing was submitted.": "未提交任何作业。",
    "Step {} is saved in {}. To go on, give --resume_from_checkpoint auto.": (
        "第 {} 步已保存在 {}。把 resume_from_checkpoint 设为 auto 即可继续。"
    ),
    "Stopped by {+} after step {} of {}, and saved {}. To go on, give --resume_from_checkpoint auto.": (
        "因{0}在第 {1} 步（共 {2} 步）后停止，已保存 {3}。把 resume_from_checkpoint 设为 auto 即可继续。"
    ),
    "the file {}": "文件 {} ",
    "The run has saved no checkpoint in {}.": "该运行尚未在 {} 中保存检查点。",
    "The process was killed before it could say why, as by kill -9, a lack of memory or a machine's restart.": (
        "进程被强制终止，未能说明原因。常见原因：kill -9、内存不足或机器重启。"
    ),
    "The process was killed by {}. {+}": "进程被 {} 终止。{}",
    "A lack of memory is a common cause.": "常见原因是内存不足。",
    "The end of its log may say why.": "原因可能在日志末尾。",
    "The process ended with status {}. The end of its log may say why.": "进程以状态 {} 退出。原因可能在日志末尾。",
    "The last one has not ended. Wait for it, or stop it.": "上一次操作尚未结束。请等待，或先停止它。",
    "It runs on {}. Stop it from there.": "它在 {} 上运行。请在那台机器上停止。",
    "{} is not a run's folder or a checkpoint, so its recipe is not known. Choose the method predict.": (
        "{} 不是运行结果文件夹或检查点，无法得知其任务类型。请把 method 设为 predict。"
    ),
    "The run in {} has no result yet. Name one of its checkpoints as the adapter or model.": (
        "{} 中的运行尚无结果。请把它的某个检查点填作适配器或模型。"
    ),
    "{} is of the recipe {}, which the web form does not have. Evaluate it with its own script.": (
        "{} 属于任务 {}，本页面没有该任务。请用它自己的脚本评估。"
    ),
    "The run held out no rows. Give eval_dataset.": "该运行没有留出评估数据。请填写 eval_dataset。",
    "{} is a classifier or an encoder, and generates no text. Score it {}": (
        "{} 是分类器或编码器，不生成文本。请在“评估”页用 method evaluate 评分。"
    ),
    "show_base needs an adapter, or a model that shardtune made. {} is neither.": (
        "show_base 需要适配器，或由 shardtune 生成的模型。{} 两者都不是。"
    ),
    "The run held out rows of its training data, and predict cannot tell which. Choose the method {}": (
        "该运行的评估数据是从训练数据中留出的，predict 无法得知是哪些。"
        "请把 method 设为 evaluate 并勾选 predict_with_generate，或填写 eval_dataset。"
    ),
    "Load a model first.": "请先加载模型。",
    "Wait for the model, or unload it.": "请等待模型就绪，或将其卸载。",
}
_OF_EXPORTS = {
    "output_dir {} holds an export. Choose another, or give --overwrite_output_dir true.": (
        "output_dir {} 中已有导出结果。请另选一个，或勾选 overwrite_output_dir。"
    ),
    "output_dir {} holds {}, and no export. Choose another.": "output_dir {} 中有其他文件（{}）。请另选一个。",
    "output_dir is also the input {}. Choose another folder.": "output_dir 同时也是输入 {}。请另选文件夹。",
    "{} holds {}. Choose another output_dir, or give --overwrite_output_dir true.": (
        "{} 中已有 {}。请另选 output_dir，或勾选 overwrite_output_dir。"
    ),
    "A whole model is model_name_or_path alone.": "完整模型只需填写 model_name_or_path。",
    "format gguf runs llama.cpp's own converter. Get it with `{}`, and give that folder as llama_cpp_dir.": (
        "format gguf 使用 llama.cpp 自带的转换脚本。请用 `{}` 获取，并把该文件夹填入 llama_cpp_dir。"
    ),
    "llama_cpp_dir: there is no {}. Give a checkout of llama.cpp's source, since {}": (
        "llama_cpp_dir：找不到 {}。请填写 llama.cpp 的源码文件夹，其二进制包不含转换脚本。"
    ),
    "format gguf is for models that generate text, and {} does not.": "format gguf 只用于生成文本的模型，而 {} 不是。",
    "{} has no adapter_config.json.{+}": "{} 中没有 adapter_config.json。{}",
    "model_name_or_path: {} has no config.json, and so no model.": "{} 中没有 config.json，因此不是模型。",
    "It is a whole model already.{+}": "它已经是完整模型。{}",
    "Give it as model_name_or_path.": "请把它填入 model_name_or_path。",
    "Its run is not finished: give one of its checkpoints.": "该运行尚未完成，请填写它的某个检查点。",
    "{} cannot name a repository on the Hub. Give hub_model_id as owner/name, in {}": (
        "{} 不能用作 Hub 仓库名。请把 hub_model_id 写成 owner/name，只用字母、数字以及其间单个的 - _ 或 .。"
    ),
    "push_to_hub needs a token. {+}": "push_to_hub 需要令牌。{}",
    "Run `hf auth login`, or set HF_TOKEN, with a token that may write.": (
        "请运行 `hf auth login` 或设置 HF_TOKEN，并使用有写权限的令牌。"
    ),
}
MESSAGES = OF_PYDANTIC | OF_THE_SYSTEM | _OF_VALUES | _OF_COMBINATIONS | _OF_FILES | _OF_RUNS | _OF_EXPORTS

"""The built-in tools: a calculator, and a replacement for verl's GSM8K tool. Neither runs code.

Their names, docstrings and schemas are part of the prompt and of the fingerprints in run.json.
"""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from jaxrl.rewards.answers import parse_numbers
from jaxrl.rewards.builtin import gsm8k
from jaxrl.verl import BaseTool, OpenAIFunctionToolSchema, ToolResponse

TOOLS = {"calculator": f"{__name__}:calculator", "gsm8k": f"{__name__}:Gsm8kTool"}
_MAX_EXPRESSION_CHARS = 200  # with no powers, this also bounds the size of the result
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    if len(expression) > _MAX_EXPRESSION_CHARS:
        raise ValueError(f"an expression may have {_MAX_EXPRESSION_CHARS} characters")
    value = _evaluate_node(ast.parse(expression.strip(), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _evaluate_node(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")


class Gsm8kTool(BaseTool):
    """Reports whether `answer` is correct. A call that does not improve the score gets -0.05."""

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        super().__init__(config, tool_schema or _GSM8K_SCHEMA)
        self._ground_truths: dict[str, Any] = {}
        self._last_scores: dict[str, float] = {}

    async def create(
        self, instance_id: str | None = None, ground_truth: Any = None, **kwargs: Any
    ) -> Any:
        if ground_truth is None:
            raise ValueError("the row has no answer, and no ground_truth in its create_kwargs")
        parse_numbers(ground_truth)  # fails the episode; in `execute` it would be a call error
        instance_id, response = await super().create(instance_id)
        self._ground_truths[instance_id], self._last_scores[instance_id] = ground_truth, 0.0
        return instance_id, response

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        answer = str(parameters.get("answer", ""))
        score = gsm8k(f"#### {answer}", self._ground_truths[instance_id])
        reward = 0.0 if score > self._last_scores[instance_id] else -0.05
        self._last_scores[instance_id] = score
        text = f"The answer {answer} is {'right' if score else 'wrong'}."
        return ToolResponse(text=text), reward, {}

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return self._last_scores[instance_id]

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        del self._ground_truths[instance_id], self._last_scores[instance_id]


_GSM8K_SCHEMA = OpenAIFunctionToolSchema.model_validate(
    {
        "type": "function",
        "function": {
            "name": "calc_gsm8k_reward",  # the name under which verl's data files pass the answer
            "description": "Checks an answer to the problem, and says whether it is right.",
            "parameters": {
                "type": "object",
                "properties": {"answer": {"type": "string", "description": "A number"}},
                "required": ["answer"],
            },
        },
    }
)

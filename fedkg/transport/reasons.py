"""What a silo's fixed reason codes mean. A silo never sends text of its own."""

from fedkg_proto import fedkg_pb2 as wire

_WORDS = {
    wire.MALFORMED: "it cannot read the job",
    wire.VERSION: "it runs another version of the task; compare `fedkg task list`",
    wire.UNSOUND_TASK: "the task failed `fedkg task check` there",
    wire.NOT_ON_OFFER: "it does not offer this task and data set",
    wire.OVER_JOB_CAP: "the job is over its cap on epsilon per job",
    wire.OVER_TOTAL_CAP: "its privacy budget cannot pay for the job",
    wire.TOO_FEW_COLLUDERS: "its roster or its policy calls for a larger c",
    wire.COHORT_TOO_SMALL: "its policy asks for a larger cohort",
    wire.UNAPPROVED_MEMBER: "it does not trust every member",
    wire.AWAITING_APPROVAL: "its operator has not approved the job",
    wire.OUTSIDE_HOURS: "it is outside its hours",
    wire.JOB_ENDED: "it has closed this job",
    wire.NO_COHORT: "it restarted, and lost the cohort's keys",
    wire.BAD_KEYS: "the cohort's keys failed its check",
    wire.STEP_REPEATED: "it has already released this step",
    wire.BAD_PARAMS: "the step's parameters are not the job's",
    wire.BAD_MODEL: "the model failed its check",
    wire.TOO_MANY_GROUPS: "its policy allows fewer groups",
    wire.TOO_MANY_JOBS: "it has had as many jobs in the last day as its policy allows",
    wire.TOO_MANY_STEPS: "its policy allows fewer steps",
    wire.NEEDS_PERIOD: "it keeps its budget by period, and the job's --period is missing or too long",
    wire.PERIOD_CLOSED: "the period has not begun, or a job on the whole history has read it",
    wire.RECORD_BEHIND: "it was restored or copied, and has just been charged what it forgot",
    wire.SECOND_COPY: "a second copy of it is running",
    wire.NOT_OPEN_TO_QUERIES: "its operator has not named the data set in the policy's query_datasets",
    wire.NO_SUCH_COLUMN: "its data set lacks a column that the job names, or has it as another kind",
}


def reason_in_words(reason: wire.Reason.ValueType) -> str:
    return _WORDS.get(reason, "it gave no known reason")

"""What a run tells its user. The names here draw a project's own figures for its report."""

from core.reporting.charts import chart
from core.reporting.figures import Tile, dots, gallery, matrix, thumbnail
from core.reporting.logs import format_table
from core.reporting.markup import Html, table, titled

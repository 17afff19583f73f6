"""The columns of the arrays that describe a scene, and the channels of the layers that the ray tracer renders."""

# Primitive rows: the inverse matrix is in columns 0 to 8.
PRIMITIVE_CENTER = 9
PRIMITIVE_RADIUS = 12
PRIMITIVE_KIND = 13
PRIMITIVE_PARAMETER = 14
PRIMITIVE_COLOR_SLOT = 15
PRIMITIVE_WIDTH = 16
MAX_PRIMITIVES = 32
SPHERE, BOX, FRUSTUM, CUTOUT = range(4)

# Instance rows. An unused row has no primitives.
PRIMITIVE_COUNT = 0
POSITION = 1
YAW_COSINE = 4
YAW_SINE = 5
SCALE = 6
BOUNDING_CENTER_Y = 7
BOUNDING_RADIUS = 8
IS_TARGET = 9
TEXTURE_INDEX = 10
TEXTURE_AMOUNT = 11
TEXTURE_SCALE = 12
SPECULAR = 13
COLORS = 14  # three RGB slots
INSTANCE_WIDTH = 23
MAX_INSTANCES = 10

# The scene row. A light is a position and a radius; the wall is the x and z of its normal, and its distance.
CAMERA = 0
RIGHT = 3
UP = 6
FORWARD = 9
KEY_LIGHT = 12
FILL_LIGHT = 16
TARGET_LIGHT = 20
WALL = 24
WALL_SHADED = 27
KEY_SHARE = 28
FILL_SHARE = 29
ROUGHNESS = 30
REFLECTION_FADE = 31
PITCH = 32
SOFTNESS = 33
LIGHT_DIRECTION = 34
WALL_GLOSSY = 37
SCENE_WIDTH = 38

# Layers of one variant: the blocked share of the key light, fill light and sky; bounce RGB; premultiplied RGBA of
# the reflections and of the objects. The variant with the targets comes first, then that without, then their alpha.
KEY, FILL, SKY = range(3)
BOUNCE = 3
REFLECTION = 6
OBJECTS = 10
VARIANT_LAYERS = 14
TARGET_ALPHA = 2 * VARIANT_LAYERS
LAYER_COUNT = TARGET_ALPHA + 1
